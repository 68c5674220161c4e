"""Hands a computed prompt's KV blocks from a prefill engine to a decode engine, over TCP."""
