"""Tool calls in the common `<tool_call>` JSON form, for both fronts."""
