"""From a model's name to an engine, and to the tokenizer and template in front of it."""
