"""Measurements of Tandem alone, and of the machine."""
