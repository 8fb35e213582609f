"""Finds the operator's plugins, and attaches them to requests."""
