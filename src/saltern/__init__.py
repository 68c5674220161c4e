"""saltern: a fast, exact LLM inference server."""
