"""Picks the family that serves a checkpoint."""

from collections.abc import Callable

from engine_service.kernels.interface import Kernels
from engine_service.models import generic
from engine_service.models.base import Model
from engine_service.models.families import bart, gpt2, llama, smolvlm, t5, whisper
from engine_service.weights.reader import Shard, Weights
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

_FAMILIES: dict[str, Callable[[Checkpoint, Weights], Model]] = {
    **dict.fromkeys(llama.MODEL_TYPES, llama.load),
    "gpt2": gpt2.load,
    "t5": t5.load,
    "bart": bart.load,
    "marian": bart.load,
    "whisper": whisper.load,
    "idefics3": smolvlm.load,
    "smolvlm": smolvlm.load,
}


def load_model(checkpoint: Checkpoint, kernels: Kernels, shard: Shard) -> Model:
    config = checkpoint.config
    if getattr(config, "quantization_config", None):
        raise StartupError(f"{checkpoint.name} cannot be served: it is stored quantized; serve the original weights")
    if shard.ranks > 1 and config.model_type not in llama.MODEL_TYPES:
        raise StartupError(f"--tensor-parallel splits only {', '.join(llama.MODEL_TYPES)}, not {config.model_type}")
    model = _FAMILIES.get(config.model_type, generic.load)(checkpoint, Weights(checkpoint, kernels, shard))
    if not all(stack.fits(checkpoint.text_config.vocab_size) for stack in (model.decoder, model.encoder) if stack):
        raise StartupError(
            f"{checkpoint.name} cannot be served: the shapes of its weights do not match its config.json"
        )
    return model
