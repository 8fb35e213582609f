"""The operators that models are written in, and their implementations: reference, cpu and cuda."""
