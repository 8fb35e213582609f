"""Writes a SmolLM2 checkpoint for llama.cpp and OpenVINO: `to_gguf MODEL FILE f16|q8_0`."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open


def main(model: str, file: str, weights: str) -> None:
    config, tokenizer = (
        json.loads(Path(hf_hub_download(model, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weights.upper()}"])
    writer.add_rope_dimension_count(head_size)
    _copy_settings(writer, config)
    _copy_vocabulary(writer, tokenizer)

    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118
            values = checkpoint.get_tensor(name).float().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values[_rotary_order(len(values), head_size)]
            kind = gguf.GGMLQuantizationType[weights.upper() if values.ndim == 2 else "F32"]
            stored = gguf.quants.quantize(values, kind)
            writer.add_tensor(renamed.get_name(name.removesuffix(".weight")) + ".weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rotary_order(rows: int, head_size: int) -> np.ndarray:
    """transformers rotates row i of a head with row i + head_size / 2; GGUF wants the two side by side."""
    head, place = np.divmod(np.arange(rows), head_size)
    return head * head_size + place // 2 + place % 2 * (head_size // 2)


def _copy_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for key, add in {
        "vocab_size": writer.add_vocab_size,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
        "pad_token_id": writer.add_pad_token_id,
    }.items():
        add(config[key])


def _copy_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    """Prompts arrive as ids, but neither peer loads a file without a tokenizer."""
    controls = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    pieces = {index: piece for piece, index in tokenizer["model"]["vocab"].items()} | controls
    ids = range(len(pieces))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[index] for index in ids])
    writer.add_token_types([gguf.TokenType["CONTROL" if index in controls else "NORMAL"] for index in ids])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([" ".join(merge) if isinstance(merge, list) else merge for merge in merges])
    writer.add_unk_token_id(0)
    writer.add_add_bos_token(False)


if __name__ == "__main__":
    main(*sys.argv[1:])
