"""The engine of an encoder: whole inputs in, a row of floats for each out, and no KV cache."""
