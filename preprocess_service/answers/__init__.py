"""Turns what an engine sends into text, reasoning and tool calls."""
