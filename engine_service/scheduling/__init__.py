"""Decides what each step runs. No tensors, modes or models."""
