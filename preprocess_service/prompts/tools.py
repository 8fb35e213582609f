"""Reads the definition of a tool, with or without OpenAI's wrapper around its function."""

from typing import Any

from preprocess_service.json_fields import parse_json_object
from tandem.errors import FieldError


def read_tool(text: str, field: str) -> dict[str, Any]:
    """The result has the wrapper, which templates expect, and a function with a name."""
    tool = parse_json_object(text, field)
    if "function" not in tool:
        tool = {"type": "function", "function": tool}
    if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
        raise FieldError(field, f"got {text[:80]!r}; must be a function definition with a name")
    return tool
