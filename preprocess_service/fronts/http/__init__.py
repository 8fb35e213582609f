"""The OpenAI-compatible front: a translation onto the pipeline."""
