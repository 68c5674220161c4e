"""An EngineClient over several remote engines. Only its index and placement work without gRPC."""
