"""The systems under test, each in processes of its own."""
