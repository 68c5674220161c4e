"""The client of one engine on another machine, over OpenEngine. It needs the `grpc` extra."""
