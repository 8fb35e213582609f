"""The Python client of Tandem."""
