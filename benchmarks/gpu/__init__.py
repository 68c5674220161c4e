"""`python -m benchmarks.gpu`: the torch backend's checks and timings."""
