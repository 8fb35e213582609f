"""Finds each of transformers' tensors in a GGUF file."""

import re
from typing import Any

from gguf import MODEL_ARCH_NAMES, TensorNameMap

from engine_service.weights.gguf.architectures import ARCHITECTURES
from engine_service.weights.gguf.expected import Expected, Tensors
from tandem.gguf.header import Header, StoredTensor

# What the gguf package's table lacks.
_OWN_NAMES = {"lm_head.weight": "output.weight", "rope_freqs.weight": "rope_freqs.weight"}
_OWN_LAYER_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
# The table knows these only with a suffix.
_RESPELLINGS = {
    r"(experts\.\w+_proj|sinks|layer_scalar)$": r"\1.weight",
    r"(experts\.\w+_proj)_bias$": r"\1.bias",
    r"dt_bias$": "dt_proj.bias",
}
# Converters may store a layer's projections of one input as one tensor, with the rows of each in turn.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# The first T5 checkpoints carry it, and no implementation reads it.
_UNUSED = {"dec.blk.0.cross_attn_rel_b.weight"}
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(\w+)(.*)")


def match_tensors(header: Header, config: Any) -> dict[str, tuple[StoredTensor, Expected]]:
    """By transformers' names. Refuses a tensor that is missing, misshapen, or has no use."""
    tensors = _with_fused_experts(header, ARCHITECTURES[header.architecture](config))
    stored_names = _stored_names(header, config, tensors)
    left = _taken_apart(header, config, {stored_names[name]: each for name, each in tensors.items()})
    matched = {}
    for name, expected in tensors.items():
        if stored := left.pop(stored_names[name], None):
            _check_shape(header, stored_names[name], stored, expected.shape)
            matched[name] = stored._replace(shape=expected.shape), expected
        elif not expected.is_optional:
            raise header.refusal(f"it lacks the tensor {stored_names[name]}")
    if others := left.keys() - _UNUSED:
        raise header.refusal(f"it has the tensor {min(others)}, for which {header.architecture} has no use")
    return matched


def _with_fused_experts(header: Header, tensors: Tensors) -> Tensors:
    """A file may have each expert's gates and values together, as transformers does."""
    for name in [name for name in tensors if name.endswith("experts.gate_proj") and f"{name}_bias" not in tensors]:
        if f"blk.{name.split('.')[2]}.ffn_gate_up_exps.weight" in header.tensors:
            count, neurons, width = tensors.pop(name).shape
            del tensors[name.replace("gate_proj", "up_proj")]
            tensors[name.replace("gate_proj", "gate_up_proj")] = Expected((count, 2 * neurons, width))
    return tensors


def _stored_names(header: Header, config: Any, tensors: Tensors) -> dict[str, str]:
    architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == header.architecture)
    table = TensorNameMap(architecture, max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)))

    def stored_name(name: str) -> str:
        if name in _OWN_NAMES:
            return _OWN_NAMES[name]
        *_, layer, part = name.split(".", 3)
        if part in _OWN_LAYER_NAMES:
            return f"blk.{layer}.{_OWN_LAYER_NAMES[part]}"
        for pattern, spelling in _RESPELLINGS.items():
            name = re.sub(pattern, spelling, name)
        found = table.get_name(name, try_suffixes=(".weight", ".bias"))
        assert found is not None, name
        return found

    return {name: stored_name(name) for name in tensors}


def _taken_apart(header: Header, config: Any, expected: dict[str, Expected]) -> dict[str, StoredTensor]:
    """The file's tensors, with the parts of each joined one in its place, and with no layers that are not run."""
    tensors = dict(header.tensors)
    for name, stored in header.tensors.items():
        if not (match := _IN_LAYER.fullmatch(name)):
            continue
        layer, kind, suffix = match.groups()
        parts = [f"blk.{layer}.{part}{suffix}" for part in _JOINED.get(kind, ())]
        if config.num_hidden_layers <= int(layer) < header.get(f"{header.architecture}.block_count", int):
            del tensors[name]
        elif parts and all(part in expected and part not in header.tensors for part in parts):
            shapes = [expected[part].shape for part in parts]
            _check_shape(header, name, stored, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
            offset = tensors.pop(name).offset
            for part, shape in zip(parts, shapes, strict=True):
                tensors[part] = stored._replace(offset=offset, shape=shape)
                offset += tensors[part].size
    return tensors


def _check_shape(header: Header, name: str, stored: StoredTensor, shape: tuple[int, ...]) -> None:
    # The quantizer drops a first axis of length 1, and the converter keeps it.
    if shape not in (stored.shape, (1, *stored.shape)):
        raise header.refusal(f"{name} has the shape {list(stored.shape)}, but its metadata implies {list(shape)}")
