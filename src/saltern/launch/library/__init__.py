"""What a Python program imports: `LLM` and `Router`."""
