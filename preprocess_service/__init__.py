"""The preprocessing service: turns prompts into ProcessorInputs, and tokens into text."""
