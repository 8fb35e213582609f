"""Checks a Prompt, and turns it into ProcessorInputs."""
