"""Reads all of a GGUF file but its weights: its header, and the configuration and tokenizer that this describes."""
