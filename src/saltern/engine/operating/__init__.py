"""What an operator does to an engine: abort, sleep, new weights and adapters."""
