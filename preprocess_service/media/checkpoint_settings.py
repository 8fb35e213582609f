"""Builds a media processor of transformers from a checkpoint's settings."""

from typing import Any

from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError, first_line


def processor_settings(checkpoint: Checkpoint, part: str) -> dict[str, Any]:
    """Newer checkpoints nest every part's settings in one file; older ones have a file for their only part."""
    settings = checkpoint.read_json("processor_config.json").get(part) or checkpoint.read_json(
        "preprocessor_config.json"
    )
    if not settings:
        raise StartupError(f"{checkpoint.name} takes media, but has no preprocessor_config.json")
    return settings


def build_processor(kind: Any, checkpoint: Checkpoint, part: str) -> Any:
    settings = processor_settings(checkpoint, part)
    try:
        return kind.from_dict(settings)
    except Exception as error:
        raise StartupError(f"The {part} settings of {checkpoint.name} are not valid: {first_line(error)}") from error
