"""`python -m benchmarks.kernels`, and the C loops that measure the machine's limits."""
