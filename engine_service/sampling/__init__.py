"""Turns logits into tokens, for all requests at once."""
