"""The config.json that a GGUF file's metadata stands for.

transformers' own reader needs torch, and drops what it has no name for: RoPE scaling, soft caps, Qwen3's head size.
"""

import math
from collections import Counter
from collections.abc import Callable

from tandem.gguf import gemma, hybrids
from tandem.gguf.decoders import decoder, experts, layer_types
from tandem.gguf.header import Header
from tandem.gguf.settings import Settings, Values

_DTYPES = {"F32": "float32", "F16": "float16"}


def model_config(header: Header) -> Values:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.refusal(f"it holds no model: its general.type is {kind!r}")
    if header.architecture not in _ARCHITECTURES:
        raise header.refusal(f"its architecture {header.architecture!r} is not one of {', '.join(_ARCHITECTURES)}")
    settings = Settings(header)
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


def _vocab_size(settings: Settings) -> int:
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


def _llama(settings: Settings) -> Values:
    """Mistral's and Mixtral's files go by this architecture too."""
    window = settings.positive_or_off("attention.sliding_window", int)
    if settings.get("expert_count", int, 0):
        return decoder(settings) | experts(settings) | {"model_type": "mixtral", "sliding_window": window}
    kind = {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}
    return decoder(settings) | kind


def _qwen(settings: Settings) -> Values:
    return decoder(settings) | {"model_type": settings.header.architecture}


def _qwen3_moe(settings: Settings) -> Values:
    """No file says that the shares are renormalized. This follows llama.cpp."""
    size = settings.positive("expert_feed_forward_length")
    mixture = experts(settings) | {"moe_intermediate_size": size, "norm_topk_prob": True}
    return decoder(settings) | mixture | {"model_type": "qwen3_moe"}


def _gpt_oss(settings: Settings) -> Values:
    values = decoder(settings)
    settings.require("expert_feed_forward_length", values["intermediate_size"], "its feed_forward_length is")
    settings.require("rope.freq_base_swa", values["rope_parameters"]["rope_theta"], "all its layers have the base")
    if values["rope_parameters"]["rope_type"] == "yarn":
        # Files from before the key existed do not say so, but no published model truncates.
        values["rope_parameters"].setdefault("truncate", False)
    return values | {
        "model_type": "gpt_oss",
        "sliding_window": settings.positive("attention.sliding_window"),
        "layer_types": layer_types(settings, values["num_hidden_layers"], 2),
        **experts(settings),
    }


def _gpt2(settings: Settings) -> Values:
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


def _t5(settings: Settings) -> Values:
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


_ARCHITECTURES: dict[str, Callable[[Settings], Values]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5_moe,
    "lfm2": hybrids.lfm2,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "t5": _t5,
}
