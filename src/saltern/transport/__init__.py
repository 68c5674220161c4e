"""Carries requests to an engine in another process, and across its restarts."""
