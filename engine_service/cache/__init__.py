"""Bookkeeping for the KV cache: blocks, sequences and prefixes. No tensors."""
