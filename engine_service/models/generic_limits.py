"""What the generic path needs of a model. A reason gives its particulars last, in brackets."""

from typing import Any

import torch
from torch import Tensor

from tandem.checkpoint import Checkpoint

OWN_ATTENTION = "it does not use transformers' attention interface, so its state cannot be paged"
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_PARTIAL_ATTENTION = "its attention reads chunks, or chosen or compressed keys, which the kernels do not"


class UnservableError(Exception):
    """Why the generic path cannot serve a model."""


def check_configuration(checkpoint: Checkpoint) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config, model_type = checkpoint.config, checkpoint.config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise UnservableError(f"it is an encoder-decoder of no built-in family ({model_type})")
    if checkpoint.text_config is not config:
        inner = checkpoint.text_config.model_type
        raise UnservableError(
            f"its text model is nested in a model that no built-in family reads ({inner} in {model_type})"
        )
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnservableError(f"transformers does not list it as a causal language model ({model_type})")
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _PAGED_LAYERS):
        all_attend = all(kind.endswith("_attention") and kind != "linear_attention" for kind in others)
        reason = _PARTIAL_ATTENTION if all_attend else "it has recurrent layers, and is of no built-in family"
        raise UnservableError(f"{reason} ({', '.join(others)})")
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not kind._can_set_attn_implementation():
        raise UnservableError(OWN_ATTENTION)


def check_inputs(model: Any, tokens: Tensor, expected: Tensor) -> None:
    """A step gives the model embeddings, and positions from zero. `expected` are its logits for `tokens` alone."""
    tolerance = 0.002 if model.get_input_embeddings().weight.dtype == torch.float32 else 0.25

    def agrees(**inputs: Tensor) -> bool:
        logits = model(**inputs, use_cache=False).logits[0].float()
        return bool((logits - expected).norm() <= tolerance * expected.norm())

    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    if agrees(inputs_embeds=model.get_input_embeddings()(tokens), position_ids=positions):
        return
    if agrees(input_ids=tokens, position_ids=positions):
        raise UnservableError("its layers need the tokens' ids, and not only their embeddings")
    raise UnservableError("it does not count its positions from zero")
