"""What the dialects share: their common fields, and the one loop that runs their jobs."""
