"""KV events in vLLM's format, over ZeroMQ."""
