"""The gRPC edge of the engine. Protobuf goes no further than this package."""
