"""One module per route group. Each builds a router that closes over its `ServerContext`."""
