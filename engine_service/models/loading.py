"""Picks the family that serves a checkpoint."""

import importlib
import pkgutil

from engine_service.models import families, generic
from engine_service.models.base import Model
from engine_service.models.generic_limits import UnservableError, check_configuration
from engine_service.models.multimodal import TEXT_ONLY, nesting_family
from engine_service.models.registry import FAMILIES, Family
from engine_service.models.sentence_models import pooled_family
from engine_service.models.towers.base import TOWERS
from engine_service.weights.reader import Weights
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.sentence_files import read_sentence_model

for _module in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_module.name}")


def family_of(checkpoint: Checkpoint) -> Family:
    """Refuses what the configuration alone rules out."""
    if (settings := read_sentence_model(checkpoint)) is not None:
        return pooled_family(checkpoint, settings)
    model_type, any_other = checkpoint.config.model_type, Family(generic.load, splits=False)
    if model_type not in (*FAMILIES, *TOWERS, *TEXT_ONLY):
        try:
            check_configuration(checkpoint)
        except UnservableError as error:
            raise StartupError(f"{checkpoint.name} cannot be served: {error}") from error
    return nesting_family(checkpoint, any_other) or FAMILIES.get(model_type, any_other)


def load_model(weights: Weights) -> Model:
    model_type, ranks = weights.checkpoint.config.model_type, weights.shard.ranks
    family = family_of(weights.checkpoint)
    if ranks > 1:
        if not family.splits:
            splitting = ", ".join(sorted(name for name, other in FAMILIES.items() if other.splits))
            raise StartupError(f"--tensor-parallel splits only {splitting} and models built on them, not {model_type}")
        config = weights.checkpoint.text_config
        # transformers gives no one value for a setting in which the layers differ.
        layers = config.per_layer_config if config.per_layer_attributes else [config]
        kv_heads = min(getattr(layer, "num_key_value_heads", layer.num_attention_heads) for layer in layers)
        if ranks > kv_heads:
            raise StartupError(f"--tensor-parallel is {ranks}; it can be at most the model's {kv_heads} KV heads")
    try:
        model = family.load(weights)
        for stack in (model.decoder, model.encoder):
            if stack is not None:
                stack.dry_run()
    except ValueError as error:
        raise weights.refusal(f"the shapes of its weights do not match its config.json: {error}") from error
    return model
