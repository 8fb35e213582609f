"""Vision towers, which turn pictures into rows of a prompt: one file for each family."""
