"""The config.json that a GGUF file's metadata stands for.

transformers' own reader needs torch, and drops what it has no name for: RoPE scaling, soft caps, Qwen3's head size.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from tandem.gguf.header import Header

logger = logging.getLogger(__name__)

Values = dict[str, Any]

_DTYPES = {"F32": "float32", "F16": "float16"}
_DEFAULT_ROPE_BASE = 10000.0
# At these values, a setting changes nothing.
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "reference",
}
# The first two tell only how the model was trained, unless YaRN reads them. Some converters write the last for Qwen2,
# whose layers are never parallel.
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "use_parallel_residual")


class _Settings:
    """The keys under the architecture's name. It notes which have been read, so that none is ignored."""

    def __init__(self, header: Header) -> None:
        self.header, self._prefix = header, f"{header.architecture}."
        self._read = set(_WITHOUT_EFFECT)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        self._read.add(key)
        return self.header.get(self._prefix + key, kind, *default)

    def positive(self, key: str, kind: type = int, *default: Any) -> Any:
        value = self.get(key, kind, *default)
        if not 0 < value < math.inf:
            raise self.header.refusal(f"its {self._prefix}{key} is {value}, and must be positive")
        return value

    def positive_or_off(self, key: str, kind: type, default: float = 0) -> Any:
        """Files write "off" as zero."""
        return self.positive(key, kind, default) if self.get(key, kind, default) else None

    def require(self, key: str, expected: float, reason: str) -> None:
        if (value := self.get(key, type(expected), expected)) != expected:
            raise self.header.refusal(f"its {self._prefix}{key} is {value}, but {reason} {expected}")

    def layers(self, key: str = "block_count", tensor_prefix: str = "blk.", *default: int) -> int:
        names = (name.removeprefix(tensor_prefix) for name in self.header.tensors if name.startswith(tensor_prefix))
        stated, found = self.positive(key, int, *default), len({name.partition(".")[0] for name in names})
        if stated != found:
            raise self.header.refusal(f"its {self._prefix}{key} is {stated}, but it has tensors for {found} layers")
        return found

    def refuse_the_rest(self) -> None:
        for name, value in self.header.metadata.items():
            key = name.removeprefix(self._prefix)
            if key != name and key not in self._read and value != _NEUTRAL.get(key):
                raise self.header.refusal(f"it sets {name} to {value!r:.60}, which is not served")


def model_config(header: Header) -> Values:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.refusal(f"it holds no model: its general.type is {kind!r}")
    if header.architecture not in _ARCHITECTURES:
        raise header.refusal(f"its architecture {header.architecture!r} is not one of {', '.join(_ARCHITECTURES)}")
    settings = _Settings(header)
    values = {
        "vocab_size": _vocab_size(settings),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": _dtype(header),
        # generation.py reads these. The defaults of a configuration's class belong to some other vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **_ARCHITECTURES[header.architecture](settings),
    }
    settings.refuse_the_rest()
    return values


def _vocab_size(settings: _Settings) -> int:
    header = settings.header
    if "token_embd.weight" not in header.tensors:
        raise header.refusal("it lacks the tensor token_embd.weight")
    rows = header.tensors["token_embd.weight"].rows
    settings.require("vocab_size", rows, "the rows of token_embd.weight number")
    if (tokens := len(header.get_list("tokenizer.ggml.tokens", str, []))) > rows:
        raise header.refusal(f"it has {tokens} tokens, but token_embd.weight has only {rows} rows")
    return rows


def _dtype(header: Header) -> str:
    """That of most weights. Quantized ones count as bfloat16, in which no model overflows."""
    weights: Counter[str] = Counter()
    for tensor in header.tensors.values():
        weights[_DTYPES.get(tensor.type.name, "bfloat16")] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0]


def _decoder(settings: _Settings) -> Values:
    """What Llama, Qwen and Gemma share."""
    width, heads = settings.positive("embedding_length"), settings.positive("attention.head_count")
    head_dim = settings.positive("attention.key_length", int, settings.get("rope.dimension_count", int, width // heads))
    settings.require("attention.value_length", head_dim, "the size of its keys is")
    settings.require("rope.dimension_count", head_dim, "whole heads are rotated, and their size is")
    kv_heads = settings.positive("attention.head_count_kv", int, heads)
    if heads % kv_heads or head_dim % 2:
        raise settings.header.refusal(f"{heads} heads of size {head_dim} cannot rotate and share {kv_heads} KV heads")
    return {
        "hidden_size": width,
        "intermediate_size": settings.positive("feed_forward_length"),
        "num_hidden_layers": settings.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.positive("context_length"),
        "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings),
    }


def _rope(settings: _Settings) -> Values:
    """Llama 3's scaling is not here: it comes as a tensor."""
    plain = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base", float, _DEFAULT_ROPE_BASE)}
    # The second key is the older name. Zero means no scaling.
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0)) or 1.0
    kind = settings.get("rope.scaling.type", str, "linear")
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    if kind not in ("linear", "yarn"):
        raise settings.header.refusal(f"its RoPE scaling {kind!r} is not one of none, linear, yarn")
    scaled = plain | {"rope_type": kind, "factor": settings.positive("rope.scaling.factor", float, factor)}
    return scaled | _yarn(settings) if kind == "yarn" else scaled


def _yarn(settings: _Settings) -> Values:
    context = settings.positive("rope.scaling.original_context_length", int, settings.positive("context_length"))
    attention_factor = settings.positive_or_off("rope.scaling.yarn_attn_factor", float)
    if attention_factor is not None and attention_factor < 1:
        # The converter writes two settings under this key. transformers' attention_factor is a scale, which YaRN
        # raises above 1. So this is attn_factor, a correction to that scale which neither library applies.
        name = settings.header.files[0].name
        logger.warning("%s sets yarn_attn_factor below 1, which is not applied, as in llama.cpp", name)
        attention_factor = None
    values = {
        "original_max_position_embeddings": context,
        "attention_factor": attention_factor,
        "beta_fast": settings.positive_or_off("rope.scaling.yarn_beta_fast", float),
        "beta_slow": settings.positive_or_off("rope.scaling.yarn_beta_slow", float),
        "truncate": settings.get("rope.scaling.yarn_truncate", bool, None),
    }
    return {name: value for name, value in values.items() if value is not None}


def _llama(settings: _Settings) -> Values:
    """Mistral's and Mixtral's files go by this architecture too."""
    window = settings.positive_or_off("attention.sliding_window", int)
    if settings.get("expert_count", int, 0):
        return _decoder(settings) | _experts(settings) | {"model_type": "mixtral", "sliding_window": window}
    kind = {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}
    return _decoder(settings) | kind


def _qwen(settings: _Settings) -> Values:
    return _decoder(settings) | {"model_type": settings.header.architecture}


def _qwen3_moe(settings: _Settings) -> Values:
    """No file says that the shares are renormalized. This follows llama.cpp."""
    size = settings.positive("expert_feed_forward_length")
    mixture = _experts(settings) | {"moe_intermediate_size": size, "norm_topk_prob": True}
    return _decoder(settings) | mixture | {"model_type": "qwen3_moe"}


def _experts(settings: _Settings) -> Values:
    return {
        "num_local_experts": settings.positive("expert_count"),
        "num_experts_per_tok": settings.positive("expert_used_count"),
    }


def _gemma(settings: _Settings, *, window: int, period: int, layers_of_27b: int) -> Values:
    """No file says how queries are scaled, and most do not say which layers slide. This follows llama.cpp."""
    values = _decoder(settings)
    layers = values["num_hidden_layers"]
    window = settings.positive_or_off("attention.sliding_window", int, window)
    period = settings.positive("attention.sliding_window_pattern", int, period)
    slides = [window and (layer + 1) % period != 0 for layer in range(layers)]
    share_of_width = values["hidden_size"] // values["num_attention_heads"]
    return values | {
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "query_pre_attn_scalar": share_of_width if layers == layers_of_27b else values["head_dim"],
    }


def _gemma2(settings: _Settings) -> Values:
    values = _gemma(settings, window=4096, period=2, layers_of_27b=46)
    settings.require("rope.freq_base_swa", values["rope_parameters"]["rope_theta"], "all its layers have the base")
    return values | {
        "model_type": "gemma2",
        "attn_logit_softcapping": settings.positive_or_off("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": settings.positive_or_off("final_logit_softcapping", float, 30.0),
    }


def _gemma3(settings: _Settings) -> Values:
    values = _gemma(settings, window=0, period=6, layers_of_27b=62)
    near = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base_swa", float, _DEFAULT_ROPE_BASE)}
    return values | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": near},
        "final_logit_softcapping": settings.positive_or_off("final_logit_softcapping", float),
    }


def _gpt2(settings: _Settings) -> Values:
    heads = settings.positive("attention.head_count")
    settings.require("attention.head_count_kv", heads, "its heads number")
    return {
        "model_type": "gpt2",
        "n_embd": settings.positive("embedding_length"),
        "n_inner": settings.positive("feed_forward_length"),
        "n_layer": settings.layers(),
        "n_head": heads,
        "n_positions": settings.positive("context_length"),
        "layer_norm_epsilon": settings.positive("attention.layer_norm_epsilon", float),
    }


def _t5(settings: _Settings) -> Values:
    width, heads = settings.positive("embedding_length"), settings.positive("attention.head_count")
    head_dim = settings.positive("attention.key_length", int, width // heads)
    settings.require("attention.value_length", head_dim, "the size of its keys is")
    settings.require("attention.head_count_kv", heads, "its heads number")
    layers = settings.layers("block_count", "enc.blk.")
    # Converters write it under both names.
    eps = settings.get("attention.layer_norm_epsilon", float, 1e-6)
    return {
        "model_type": "t5",
        "d_model": width,
        "d_kv": head_dim,
        "d_ff": settings.positive("feed_forward_length"),
        "num_layers": layers,
        "num_decoder_layers": settings.layers("decoder_block_count", "dec.blk.", layers),
        "num_heads": heads,
        "n_positions": settings.positive("context_length"),
        "layer_norm_epsilon": settings.positive("attention.layer_norm_rms_epsilon", float, eps),
        "relative_attention_num_buckets": settings.positive("attention.relative_buckets_count"),
        "feed_forward_proj": "gated-gelu" if "enc.blk.0.ffn_gate.weight" in settings.header.tensors else "relu",
        "decoder_start_token_id": settings.get("decoder_start_token_id", int, 0),
    }


_ARCHITECTURES: dict[str, Callable[[_Settings], Values]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "t5": _t5,
}
