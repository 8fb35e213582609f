"""The built-in decoding modes."""
