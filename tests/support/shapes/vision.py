"""Tiny checkpoints with vision towers, with their processors' settings in the files that published ones have."""

import json

import torch
import transformers

from tests.support.tiny import DECODER, byte_level_tokenizer, randomize

CONTEXT = 512
_TEXT = DECODER | {"max_position_embeddings": CONTEXT}
_TOWER = {"hidden_size": 24, "intermediate_size": 37, "initializer_range": 0.2}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}

_PIXTRAL = _LAYERS | {"model_type": "pixtral", "patch_size": 3, "image_size": 42}
_MISTRAL3 = {"vision_config": _PIXTRAL, "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None}}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": DECODER["hidden_size"]}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}


def _three_axes(sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **others}}


_QWEN3_TEXT = _TEXT | {"head_dim": 22, "num_hidden_layers": 3} | _three_axes([5, 3, 3])
_QWEN3_5_TEXT = _TEXT | _three_axes([2, 2, 1], partial_rotary_factor=0.5)
_QWEN3_5_TEXT |= {"head_dim": 20, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5_TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5_TEXT |= {"linear_key_head_dim": 10, "linear_value_head_dim": 14}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 41}
_GEMMA_TEXT = _TEXT | {"head_dim": 16, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_TOWER = _LAYERS | {"num_key_value_heads": 2, "head_dim": 12, "patch_size": 2, "position_embedding_size": 300}
_GEMMA4_TEXT = _GEMMA_TEXT | {"global_head_dim": 24, "vocab_size_per_layer_input": DECODER["vocab_size"]}

SHAPES = {
    "mistral3": ("mistral3", _MISTRAL3, torch.bfloat16),
    # Its text model has no family, and its projector reads an inner layer of the tower.
    "ministral3-vision": (
        "mistral3",
        _MISTRAL3
        | {"text_config": _TEXT | {"model_type": "ministral3", "head_dim": 12}, "tie_word_embeddings": False}
        | {"vision_feature_layer": -2, "multimodal_projector_bias": True},
        torch.float32,
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {
            "text_config": _TEXT | _three_axes([1, 2, 3]),
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 3},
        },
        torch.bfloat16,
    ),
    "qwen3-vl": ("qwen3_vl", {"text_config": _QWEN3_TEXT, "vision_config": _QWEN3_TOWER}, torch.bfloat16),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {"text_config": _QWEN3_TEXT | _EXPERTS, "vision_config": _QWEN3_TOWER},
        torch.float32,
    ),
    "qwen3.5-vision": ("qwen3_5", {"text_config": _QWEN3_5_TEXT, "vision_config": _QWEN3_TOWER}, torch.bfloat16),
    "qwen3.5-moe-vision": (
        "qwen3_5_moe",
        {
            "text_config": _QWEN3_5_TEXT | _EXPERTS | {"shared_expert_intermediate_size": 29},
            "vision_config": _QWEN3_TOWER,
        },
        torch.float32,
    ),
    "gemma3-vision": (
        "gemma3",
        {
            "text_config": _GEMMA_TEXT | {"query_pre_attn_scalar": 24},
            "vision_config": _LAYERS | {"image_size": 30, "patch_size": 3, "vision_use_head": False},
            "mm_tokens_per_image": 25,
        },
        torch.bfloat16,
    ),
    # As the small ones: per-layer embeddings, clipped projections, and causal attention throughout.
    "gemma4-vision": (
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 7},
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
        },
        torch.bfloat16,
    ),
    "gemma4-large-vision": (
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4_TOWER | {"standardize": True},
        },
        torch.float32,
    ),
}

_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA4_TOKENS = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
_GEMMA4_TOKENS |= {"audio_token_id": "<|audio|>", "boa_token_id": "<|audio>", "eoa_token_index": "<audio|>"}
# By the start of a model type: its special tokens, by the names that config.json has for their ids.
_TOKENS = {
    "mistral3": {"image_token_index": "[IMG]", "image_break_id": "[IMG_BREAK]", "image_end_id": "[IMG_END]"},
    "qwen": _QWEN_TOKENS,
    "gemma3": {
        "image_token_index": "<image_soft_token>",
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
    },
    "gemma4": _GEMMA4_TOKENS | {"video_token_id": "<|video|>"},
}
# What its chat template writes for an image, and for a video.
MARKS = {
    "mistral3": ("[IMG]", ""),
    "qwen": ("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"),
    "gemma3": ("<start_of_image>", ""),
    "gemma4": ("<|image|>", "<|video|>"),
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_QWEN_CUTS = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
_PROCESSOR_FILES = {
    "mistral3": {
        "preprocessor_config.json": _COLOURS | {"size": {"longest_edge": 42}, "patch_size": 3},
        "processor_config.json": {"patch_size": 3, "spatial_merge_size": 2},
    },
    "qwen2": {"preprocessor_config.json": _QWEN_CUTS | {"min_pixels": 256, "max_pixels": 1900}},
    "qwen3": {
        "preprocessor_config.json": _QWEN_CUTS | _COLOURS | {"size": {"shortest_edge": 256, "longest_edge": 1900}},
        "video_preprocessor_config.json": _QWEN_CUTS | {"size": {"shortest_edge": 1024, "longest_edge": 5000}},
    },
    "gemma3": {
        "preprocessor_config.json": _COLOURS | {"size": {"height": 30, "width": 30}, "do_pan_and_scan": None},
        "processor_config.json": {"image_seq_length": 25},
    },
    "gemma4": {"processor_config.json": {"image_processor": {"patch_size": 2, "max_soft_tokens": 70}}},
}


def of_family(table, model_type):
    return next(value for start, value in table.items() if model_type.startswith(start))


def save(name, shape, folder):
    model_type, values, dtype = shape
    tokenizer, special = byte_level_tokenizer(), of_family(_TOKENS, model_type)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special.values())})
    image, video = of_family(MARKS, model_type)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    ids = {setting: tokenizer.convert_tokens_to_ids(token) for setting, token in special.items()}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)), **ids)
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    _randomize_tower(model)
    if model_type.startswith("gemma"):
        # Its head is its scaled embeddings, so with a last norm near one it would only repeat the last token.
        model.model.language_model.norm.weight.data.normal_(-1 if model_type == "gemma3" else 0, 1)
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    tokenizer.save_pretrained(folder)
    for file, settings in of_family(_PROCESSOR_FILES, model_type).items():
        (folder / file).write_text(json.dumps(settings))
    return folder


def _randomize_tower(model):
    """These start as constants, or so small that an image would hardly matter."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("mm_input_projection_weight", "position_embedding_table", "std_bias", "std_scale")):
            tensor.normal_(0, 0.5)
        elif "multi_modal_projector" in name and tensor.ndim == 2:
            tensor.normal_(0, 0.2)
        elif name.endswith(("put_min", "put_max")):
            tensor.fill_(1.5 if name.endswith("max") else -1.25)
