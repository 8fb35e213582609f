"""A request's options: their defaults, and the checks between them."""
