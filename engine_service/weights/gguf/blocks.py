"""Unpacks GGUF's types of blocks into the general form.

numpy is slow over short runs of bytes. So each run is moved as one opaque item, and arithmetic sees only flat arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, MXFP4
from numpy.typing import NDArray

from engine_service.kernels.quantized import Blocks, Form

# Of uint8. The types of numpy take any arithmetic with an int to widen it.
Bytes = NDArray[Any]
# The fields of some blocks by name, each as a flat array.
Fields = dict[str, Bytes]


@dataclass(frozen=True)
class BlockType:
    form: Form
    # The bytes of each field of a block, in order.
    sizes: dict[str, int]
    # Gives the bytes of each member of Blocks, by name.
    decode: Callable[[Fields], Fields]

    def unpack(self, rows: Bytes) -> Blocks:
        """`rows` is contiguous, [rows, the bytes of a row]."""
        blocks = rows.reshape(-1).view([(name, _item(size)) for name, size in self.sizes.items()])
        members = self.decode({name: blocks[name].copy().view(np.uint8) for name in self.sizes})
        types = {"codes": torch.uint8, "scales": self.form.scale_type, "offsets": self.form.scale_type}
        return Blocks(
            **{
                name: torch.from_numpy(values.reshape(len(rows), -1)).view(types.get(name, torch.int8))
                for name, values in members.items()
            }
        )


def _item(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each value. Each `run` of bytes holds that many values in its lowest bits, then as many above them."""
    item, count = _item(run), 8 // bits
    values = np.empty((len(packed) // run, count), item)
    # Eight bytes at a time, where the length allows it. The mask drops what a shift carries between them.
    words: NDArray[Any] = packed.view(np.uint64) if len(packed) % 8 == 0 else packed
    mask = words.dtype.type(int.from_bytes(bytes([2**bits - 1]) * words.itemsize))
    for place in range(count):
        part = words >> words.dtype.type(place * bits)
        part &= mask
        values[:, place] = part.view(item)
    return values.view(np.uint8).reshape(-1)


def _joined(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    """Overwrites both."""
    high *= 2**low_bits
    low |= high
    return low


def _negated(halves: Bytes) -> Bytes:
    return (halves.view(np.uint16) ^ 0x8000).view(np.uint8)


def _q8(block: Fields) -> Fields:
    return {"codes": block["codes"] ^ 0x80, "scales": block["scale"]}


def _q4_or_q5(block: Fields) -> Fields:
    members = {"codes": _spread(block["low"], 4, 16), "scales": block["scale"]}
    if "high" in block:
        members["codes"] = _joined(members["codes"], np.unpackbits(block["high"], bitorder="little"), 4)
    if "minimum" in block:
        members["offsets"] = _negated(block["minimum"])
    return members


def _q2_k(block: Fields) -> Fields:
    steps = {"scale_steps": block["steps"] & 15, "offset_steps": block["steps"] >> 4}
    return {"codes": _spread(block["low"], 2, 32), "scales": block["scale"], "offsets": block["offset"], **steps}


def _q3_k(block: Fields) -> Fields:
    codes = _joined(_spread(block["low"], 2, 32), _spread(block["high"], 1, 32), 2)
    steps = _joined(_spread(block["low_steps"], 4, 8), _spread(block["high_steps"], 2, 4), 4)
    return {"codes": codes, "scales": block["scale"], "scale_steps": steps - 32}


def _q4_k_or_q5_k(block: Fields) -> Fields:
    codes = _spread(block["low"], 4, 32)
    if "high" in block:
        codes = _joined(codes, _spread(block["high"], 1, 32), 4)
    members = {"codes": codes, "scales": block["scale"], "offsets": block["offset"]}
    # The first four steps of each kind have a byte each. Its two spare bits complete the nibble of a later step.
    for name, nibbles in (("scale_steps", block["later_steps"] & 15), ("offset_steps", block["later_steps"] >> 4)):
        first, later = block[name] & 63, _joined(nibbles, block[name] >> 6, 4)
        members[name] = np.stack([first.view(np.uint32), later.view(np.uint32)], axis=1).view(np.uint8)
    return members


def _q6_k(block: Fields) -> Fields:
    codes = _joined(_spread(block["low"], 4, 64), _spread(block["high"], 2, 32), 4)
    return {"codes": codes, "scales": block["scale"], "scale_steps": block["steps"]}


def _iq4_xs(block: Fields) -> Fields:
    steps = _joined(_spread(block["low_steps"], 4, 1), _spread(block["high_steps"], 2, 1), 4)
    return {"codes": _spread(block["low"], 4, 16), "scales": block["scale"], "scale_steps": steps - 32}


# The bfloat16 of each exponent. They are halved, since the levels are doubled to be whole.
_POWERS_OF_TWO = (2.0 ** torch.arange(-128, 128, dtype=torch.float64)).bfloat16().view(torch.int16).numpy()


def _mxfp4(block: Fields) -> Fields:
    return {"codes": _spread(block["low"], 4, 16), "scales": _POWERS_OF_TWO.take(block["exponent"]).view(np.uint8)}


_K_STEPS = {"scale": 2, "offset": 2, "scale_steps": 4, "offset_steps": 4, "later_steps": 4}
BLOCK_TYPES = {
    Type.Q8_0: BlockType(Form(8, 32, zero=128), {"scale": 2, "codes": 32}, _q8),
    Type.Q4_0: BlockType(Form(4, 32, zero=8), {"scale": 2, "low": 16}, _q4_or_q5),
    Type.Q4_1: BlockType(Form(4, 32, has_offsets=True), {"scale": 2, "minimum": 2, "low": 16}, _q4_or_q5),
    Type.Q5_0: BlockType(Form(5, 32, zero=16), {"scale": 2, "high": 4, "low": 16}, _q4_or_q5),
    Type.Q5_1: BlockType(Form(5, 32, has_offsets=True), {"scale": 2, "minimum": 2, "high": 4, "low": 16}, _q4_or_q5),
    Type.Q2_K: BlockType(
        Form(2, 256, has_offsets=True, group=16, has_small_steps=True),
        {"steps": 16, "low": 64, "scale": 2, "offset": 2},
        _q2_k,
    ),
    Type.Q3_K: BlockType(
        Form(3, 256, zero=4, group=16), {"high": 32, "low": 64, "low_steps": 8, "high_steps": 4, "scale": 2}, _q3_k
    ),
    Type.Q4_K: BlockType(Form(4, 256, has_offsets=True, group=32), _K_STEPS | {"low": 128}, _q4_k_or_q5_k),
    Type.Q5_K: BlockType(Form(5, 256, has_offsets=True, group=32), _K_STEPS | {"high": 32, "low": 128}, _q4_k_or_q5_k),
    Type.Q6_K: BlockType(Form(6, 256, zero=32, group=16), {"low": 128, "high": 64, "steps": 16, "scale": 2}, _q6_k),
    Type.IQ4_NL: BlockType(Form(4, 32, levels=IQ4_NL.kvalues), {"scale": 2, "low": 16}, _q4_or_q5),
    Type.IQ4_XS: BlockType(
        Form(4, 256, levels=IQ4_NL.kvalues, group=32),
        {"scale": 2, "high_steps": 2, "low_steps": 4, "low": 128},
        _iq4_xs,
    ),
    Type.MXFP4: BlockType(Form(4, 32, torch.bfloat16, levels=MXFP4.kvalues), {"exponent": 1, "low": 16}, _mxfp4),
}
