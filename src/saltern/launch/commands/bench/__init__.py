"""`saltern bench`, whose workloads and timing the project's benchmarks share."""
