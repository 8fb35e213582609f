"""Decoding options: the table that declares each once, and their conversion to and from GenerationConfig."""
