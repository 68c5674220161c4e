"""`saltern batch`."""
