"""Makes a tiny random-weight checkpoint of any model type, by shrinking its default configuration."""

import copy
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.tiny import BOS, CONTEXT, EOS, PAD, VOCAB_SIZE

_MAPPINGS = [
    getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    for task in ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
]
MODEL_TYPES = sorted({model_type for mapping in _MAPPINGS for model_type in mapping})
# Ids from here on stand for media and the like.
ORDINARY_TOKENS = 300
NO_TIMESTAMPS = VOCAB_SIZE - 1
# Of windows and the like. As in real models, it is more than the engine tries at start. The sweep's prompts pass it.
REACH = 24
_LAYERS = 4
_MOST_PARAMETERS = 30e6

_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth|layers"
# The first pattern that matches a setting's name gives its value.
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len": CONTEXT,
    r"(sliding_|keep_|attention_)?window(_size)?|attention_chunk_size|index_topk|floor_scale": REACH,
    r"original_max_position_embeddings": REACH,
    _DEPTH: _LAYERS,
    r"mamba_d_head": 32,
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(.*_)?n?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|ssm_state_size": 8,
    r"v_head_dim": 12,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|.*lora_rank|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|n_shared_experts|first_k_dense_replace": 1,
    r"max_window_layers|num_kv_shared_layers": 2,
    r".*(intermediate|ffn|mlp).*(size|dim)(_mlp)?|d_ff|dff|n_inner": 48,
    r"(.*_)?(hidden|embed|embedding|emb|output|projection|proj)_(size|dim)|d_model|n_embd|dim|width": 64,
}
# Latent attention has a key for each head, and calls its rotated part a head.
_LATENT = {r"num_key_value_heads": 4, r"head_dim": 8}
# Some defaults leave these unset, though the model needs them.
_NEEDED = r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok"
_AXES = {"mrope_section": [4, 2, 2]}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | _AXES}
# By the type of a configuration, nested or not: what its defaults lack to be like a published model.
_ADDED = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen2_5_vl_text": _THREE_AXES,
    "qwen2_vl_text": _THREE_AXES,
    "xmod": {"default_language": "en_XX"},
}


def save_default_config(model_type, folder):
    transformers.CONFIG_MAPPING[model_type]().save_pretrained(folder)


def save_shrunk(model_type, folder):
    """Returns the model's class. Raises if no way of shrinking it gives a model that runs."""
    class_name = next(mapping[model_type] for mapping in _MAPPINGS if model_type in mapping)
    kind = getattr(transformers, class_name if isinstance(class_name, str) else class_name[0])
    failures = []
    for values in _shrunk_settings(model_type):
        try:
            built = _build(kind, transformers.CONFIG_MAPPING[model_type](**values))
            if not getattr(built.config, "is_encoder_decoder", False):
                built.generate(input_ids=torch.arange(3, 9)[None], max_new_tokens=2, use_cache=False)
            break
        except Exception as error:
            failures.append(error)
    else:
        raise failures[0]
    built.generation_config = transformers.GenerationConfig(
        bos_token_id=BOS, eos_token_id=EOS, pad_token_id=PAD, decoder_start_token_id=BOS
    )
    if model_type == "whisper":
        built.generation_config.no_timestamps_token_id, built.generation_config.is_multilingual = NO_TIMESTAMPS, False
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
    built.save_pretrained(folder)
    return kind


def _shrunk_settings(model_type):
    """Configurations differ in which of their settings follow from others, and in what they demand of sizes."""
    defaults = transformers.CONFIG_MAPPING[model_type]().to_dict()
    for sizes in ({}, {r"(.*_)?(key_value|kv)_heads": 4}, {_DEPTH: None}):
        for keeps_derived, fills in itertools.product((True, False), (False, True)):
            values = _shrink(copy.deepcopy(defaults), _SIZES | sizes, keeps_derived, fills)
            yield {name: value for name, value in values.items() if name != "model_type"}


def _shrink(values, sizes, keeps_derived, fills):
    if values.get("kv_lora_rank"):
        sizes = _LATENT | sizes
    depths = {value for name, value in values.items() if re.fullmatch(_DEPTH, str(name)) and type(value) is int}
    result = {}
    for name, value in values.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, str(name))), None)
        if name == "per_layer_config":
            layers = {index: each for index, each in (value or {}).items() if int(index) < _LAYERS}
            if layers:
                result[name] = _shrink(layers, sizes, keeps_derived, fills)
        elif name == "rope_parameters" and value and "mrope_section" in value:
            result[name] = _shrink(value, sizes, keeps_derived, fills) | _AXES
        elif isinstance(value, dict):
            result[name] = _shrink(value, sizes, keeps_derived, fills)
        elif fills and value is None and re.fullmatch(_NEEDED, name):
            result[name] = size
        elif isinstance(value, list | tuple) and len(value) in depths and sizes[_DEPTH]:
            if keeps_derived:
                result[name] = [size or each for each in _one_of_each(value)]
        elif re.search(r"token_(id|index)$", str(name)) and value is not None:
            result[name] = _token(name, value)
        elif name == "is_decoder":
            result[name] = not values.get("is_encoder_decoder")
        elif size and type(value) is int and value > 0:
            result[name] = (
                value if name == "type_vocab_size" else size if re.fullmatch(_DEPTH, name) else min(value, size)
            )
        else:
            result[name] = value
    return result | copy.deepcopy(_ADDED.get(values.get("model_type"), {}))


def _one_of_each(layers):
    """As many as the tiny model has, with every kind among them, and the last still last."""
    kinds = [each for index, each in enumerate(layers) if each not in layers[:index]][: _LAYERS - 1]
    return [*(kinds * _LAYERS)[: _LAYERS - 1], layers[-1]]


def _token(name, value):
    known = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD, "decoder_start_token_id": BOS}
    return known.get(name, ORDINARY_TOKENS + value % (VOCAB_SIZE - ORDINARY_TOKENS) if type(value) is int else value)


@torch.no_grad()
def _build(kind, config):
    with torch.device("meta"):
        if (count := kind(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    # The usual weights are so small that attention would hardly count, and norms and biases would hide.
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            parameter.normal_(std=0.15)
        elif parameter.is_floating_point():
            parameter += 0.2 * torch.randn_like(parameter)
    return model
