"""Structured output. llguidance runs in other processes, where it can hold up no step."""
