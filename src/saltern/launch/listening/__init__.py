"""Ports, and the HTTP servers that answer on them."""
