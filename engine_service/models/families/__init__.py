"""One file for each family. Each registers its model types, and is imported on first use."""
