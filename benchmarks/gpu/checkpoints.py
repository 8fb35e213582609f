"""Llama shapes with random weights. Their values have no bearing on speed, as long as they are not zeros."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import DEVICE, ON_GPU
from tests.support.schemes import save_checkpoint
from tests.support.tiny import byte_level_tokenizer

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_SHAPES: dict[str, dict[str, Any]] = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def config_of(name: str) -> Any:
    """`name` is a shape, which may end in -4bit."""
    values = _LLAMA | _SHAPES[name.removesuffix("-4bit")] | ({} if ON_GPU else _TINY)
    return transformers.LlamaConfig(**values, eos_token_id=None, pad_token_id=0)


def random_checkpoint(name: str, models: Path) -> Path:
    folder, unfinished = models / f"{name}-{DEVICE}", models / f"{name}-{DEVICE}.new"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config_of(name), dtype=torch.bfloat16)
        if name.endswith("-4bit"):
            _save_as_gptq(model, unfinished)
        else:
            model.save_pretrained(unfinished)
        byte_level_tokenizer().save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def bytes_a_step(name: str, folder: Path) -> int:
    """A step reads every weight but the input embeddings, unless those are the head too."""
    config = config_of(name)
    unread: int = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size * torch.bfloat16.itemsize
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) - unread


def _save_as_gptq(model: Any, folder: Path) -> None:
    """The layers get random 4-bit codes, in groups of 128."""
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        groups, shape = -(-inputs // 128), (inputs // 8, outputs)
        tensors[f"{name}.qweight"] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=DEVICE)
        # Zero points of 8, each stored less one.
        tensors[f"{name}.qzeros"] = torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{name}.scales"] = torch.full((groups, outputs), 0.004, dtype=torch.float16)
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    config = model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": scheme}
    save_checkpoint(folder, config, {name: tensor.cpu() for name, tensor in tensors.items()})
