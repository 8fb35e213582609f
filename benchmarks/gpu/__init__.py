"""Checks and measures the engine on a GPU, with random weights: `python -m benchmarks.gpu`."""
