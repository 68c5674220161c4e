"""`python -m benchmarks.scenarios`: cases that the four workloads leave out."""
