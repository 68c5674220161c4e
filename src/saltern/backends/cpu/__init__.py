"""The native CPU backend: C kernels over packed, memory-mapped weights."""
