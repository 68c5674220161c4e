"""Measurements against other servers. They run by hand, from the root of a clone."""
