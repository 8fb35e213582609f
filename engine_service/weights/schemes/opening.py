"""Picks the scheme that a checkpoint's quantization_config names."""

from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError


def with_scheme(checkpoint: Checkpoint, source: WeightSource) -> WeightSource:
    if getattr(checkpoint.config, "quantization_config", None):
        raise StartupError(f"{checkpoint.name} cannot be served: it is stored quantized; serve the original weights")
    return source
