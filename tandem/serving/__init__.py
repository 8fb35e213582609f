"""The gRPC server that both services run, and what it admits."""
