"""Measures single features, each against Tandem itself without it: `python -m benchmarks.features`."""
