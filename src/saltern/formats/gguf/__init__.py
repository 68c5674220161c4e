"""GGUF files: their parts and headers, and what these say in transformers' terms."""
