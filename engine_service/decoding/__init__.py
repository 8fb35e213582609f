"""Decoding: strategies, logits processors, token choice, stopping and plugins."""
