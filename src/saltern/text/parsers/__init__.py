"""Splits a model's reply into text, reasoning and tool calls. A file for each format."""
