"""The KV blocks, the prefixes that they cache, and the events that tell of both."""
