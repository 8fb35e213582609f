"""The protocols that callers speak. Each is a translation to the one pipeline."""
