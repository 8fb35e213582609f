"""Builds a media processor of transformers from a checkpoint's settings."""

from typing import Any

from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError, first_line


def build_processor(kind: Any, checkpoint: Checkpoint, part: str) -> Any:
    settings = checkpoint.processor_settings(part)
    if not settings:
        raise StartupError(f"{checkpoint.name} takes media, but has no preprocessor_config.json")
    try:
        return kind.from_dict(settings)
    except Exception as error:
        raise StartupError(f"The {part} settings of {checkpoint.name} are not valid: {first_line(error)}") from error
