"""The PyTorch backend. Importing this package imports nothing, so it is safe without the extra."""
