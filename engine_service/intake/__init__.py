"""Turns request messages into tasks, or refuses them."""
