"""The OpenEngine gRPC API. It needs the `grpc` extra."""

from saltern.frontends.grpc.server import GrpcServer

__all__ = ["GrpcServer"]
