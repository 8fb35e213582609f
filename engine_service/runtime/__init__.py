"""Runs a model: packs sequences into rows, compiles the step, and stores keys and values."""
