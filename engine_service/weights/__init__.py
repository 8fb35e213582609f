"""Reads a checkpoint's tensors, whatever their file format."""
