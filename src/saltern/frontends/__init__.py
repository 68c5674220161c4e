"""The ways in. A frontend reaches the engine only through `EngineClient`."""
