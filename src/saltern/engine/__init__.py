"""Scheduling, the KV cache and the step loop."""
