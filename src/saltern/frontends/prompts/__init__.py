"""From a caller's text, messages and files to a prompt that fits the model."""
