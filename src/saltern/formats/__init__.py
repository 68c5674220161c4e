"""Readers for the files that a model comes in."""
