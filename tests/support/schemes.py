"""Writes checkpoints in each quantization scheme, with packers that share no code with Tandem's readers."""

import json
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.support import tiny

# Packing needs multiples of 8. Groups of 32 do not fill these, and two ranks split a group.
_DECODER = tiny.DECODER | {"hidden_size": 96, "intermediate_size": 168, "head_dim": 24}
_FAMILIES = {
    "llama": _DECODER | {"attention_bias": True},
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "gemma2": tiny.CAUSAL["gemma2"][1] | _DECODER,
    "gpt2": tiny.CAUSAL["gpt2"][1] | {"n_embd": 72},
    "t5": tiny.ENCODER_DECODER["flan-t5"][1] | {"d_model": 64, "d_kv": 16, "d_ff": 104, "num_layers": 2},
    "bart": tiny.ENCODER_DECODER["bart"][1] | {"d_model": 72, "encoder_layers": 1},
    "olmo2": _DECODER,
}


class Recipe(NamedTuple):
    config: dict
    # From a float32 matrix to a module's tensors, and the float32 matrix that they stand for.
    quantize: Callable


def _round(weight, bits, groups, symmetric):
    """Gives codes [outputs, inputs], scales and zero points [outputs, groups], and what they stand for."""
    top, parts = 2**bits - 1, [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    high = torch.stack([part.amax(1).clamp(min=0) for part in parts], 1)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _pack_rows(codes, bits, order=None):
    """Field i of a word takes row order[i] of each run of rows."""
    count, codes = 32 // bits, codes.numpy().astype(np.uint32)
    words = np.zeros((len(codes) // count, codes.shape[1]), np.uint32)
    for field, row in enumerate(order or range(count)):
        words |= codes[row::count] << np.uint32(field * bits)
    return torch.from_numpy(words.view(np.int32))


def _groups(weight, group_size):
    return torch.arange(weight.shape[1]) // (group_size if group_size > 0 else weight.shape[1])


def _shuffle(weight):
    """Each matrix has its own, so that stacked projections differ."""
    seed = zlib.crc32(weight.numpy().tobytes())
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    def quantize(weight):
        groups = _groups(weight, group_size)[_shuffle(weight) if desc_act else slice(None)]
        codes, scales, zeros, widened = _round(weight, bits, groups, sym)
        tensors = {"qweight": _pack_rows(codes.T, bits), "qzeros": _pack_rows(zeros, bits).T}
        if checkpoint_format == "gptq":
            # As in GPTQModel, a zero point of 0 borrows from its neighbour.
            tensors["qzeros"] -= _pack_rows(torch.ones_like(zeros), bits).T
        return tensors | {"scales": scales.T, "g_idx": groups.int()}, widened

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Recipe(config | {"checkpoint_format": checkpoint_format}, quantize)


def awq(group_size=32, zero_point=True):
    def quantize(weight):
        codes, scales, zeros, widened = _round(weight, 4, _groups(weight, group_size), not zero_point)
        qweight, qzeros = (_pack_rows(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]).T for each in (codes, zeros))
        return {"qweight": qweight, "scales": scales.T} | ({"qzeros": qzeros} if zero_point else {}), widened

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": zero_point, "version": "GEMM"}
    return Recipe(config, quantize)


def fp8(block=(32, 32), part="weight_scale_inv", scale_type=torch.float32):
    def quantize(weight):
        height, width = block or weight.shape
        peaks = [[tile.abs().max() for tile in band.split(width, 1)] for band in weight.split(height)]
        scales = (torch.tensor(peaks) / 448).to(scale_type)
        spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, part: scales if block else scales.reshape(())}, codes.float() * spread

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Recipe(config | {"weight_block_size": block and list(block)}, quantize)


def calibrate(weight, arguments):
    """compressed-tensors' scales and zero points, from the least and the greatest weight that share each."""
    from compressed_tensors.quantization.utils import calculate_qparams

    height = 1 if arguments.strategy in ("group", "channel") else len(weight)
    height, width = arguments.block_structure or (height, arguments.group_size or weight.shape[1])
    tiles = [band.split(width, 1) for band in weight.split(height)]
    low, high = (torch.tensor([[end(tile) for tile in band] for band in tiles]) for end in (torch.min, torch.max))
    scales, zeros = calculate_qparams(low, high, arguments)
    return (scales[0], zeros[0]) if arguments.strategy == "tensor" else (scales, zeros)


def compressed(format, *, act_order=False, **arguments):
    """The library quantizes, packs and unpacks. It has dropped act-order, so that is done around it."""

    def quantize(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = BaseCompressor.get_value_from_registry(format)
        scales, zeros = calibrate(weight, scheme.weights)
        scales = scales.bfloat16()
        state = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        widened = compressor.decompress(state | {"weight_scale": scales.float()}, scheme)["weight"]
        if not act_order:
            return state, widened
        shuffle, bits = _shuffle(weight), arguments["num_bits"]
        codes = unpack_from_int32(state["weight_packed"], bits, weight.shape)[:, shuffle]
        groups = _groups(weight, arguments["group_size"])[shuffle].int()
        return state | {"weight_packed": pack_to_int32(codes, bits), "weight_g_idx": groups}, widened[:, shuffle]

    group = {"targets": ["Linear"], "weights": arguments | {"actorder": "group" if act_order else None}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return Recipe(config | {"ignore": ["lm_head"], "quantization_status": "compressed"}, quantize)


def tiny_model(family, **values):
    """In float32, with values that bfloat16 holds."""
    config = transformers.AutoConfig.for_model(family, **_FAMILIES[family] | values)
    has_encoder = getattr(config, "is_encoder_decoder", False)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return tiny.randomize(kind.from_config(config)).bfloat16().float().requires_grad_(False)


def save_quantized(family, recipe, folder, **values):
    """Gives the folders of a tiny quantized checkpoint, and of the float32 one that it stands for."""
    model, stored, widened = tiny_model(family, **values), folder / "quantized", folder / "widened"
    tensors = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings():
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            parts, rounded = recipe.quantize(weight.contiguous())
            weight.copy_(rounded)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    model.save_pretrained(widened)
    quantized = {f"{name.rpartition('.')[0]}.weight" for name in tensors}
    tensors |= {name: each.bfloat16() for name, each in model.named_parameters() if name not in quantized}
    config = model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": recipe.config}
    save_checkpoint(stored, config, tensors)
    model.generation_config.save_pretrained(stored)
    for each in (stored, widened):
        tiny.byte_level_tokenizer().save_pretrained(each)
    return stored, widened


def save_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
