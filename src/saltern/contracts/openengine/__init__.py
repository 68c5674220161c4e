"""The OpenEngine protocol, for both its server and its client. It needs the `grpc` extra."""
