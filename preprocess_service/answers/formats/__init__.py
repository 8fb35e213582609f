"""Each family's way to write a tool call: how to read one, and the grammar that allows nothing else."""
