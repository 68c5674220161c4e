"""Structured output, from what a caller asks for to the grammar that an engine is sent."""
