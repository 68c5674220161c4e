"""The command line and `LLM`: the only code that wires frontends to an engine."""
