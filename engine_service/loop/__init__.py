"""The engine's loop, and a request's state inside it."""
