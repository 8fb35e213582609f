"""Turns what an engine sends into text and tool calls."""
