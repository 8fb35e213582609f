"""The operators in plain torch. The other backends are tested against these."""
