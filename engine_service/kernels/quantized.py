"""Quantized weights, in one general form that every file format is read into, and that every backend packs.

    weight = scale * scale_step * level(code) - offset * offset_step

A block of a row's inputs shares a scale and an offset. The groups within a block each have their own integer steps.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Bounds the temporary copies that reading makes.
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Form:
    # Of a code: 2, 3, 4, 5, 6 or 8.
    bits: int
    # The inputs that share a scale: 32, 64, 128 or 256.
    block: int
    # Of scales and offsets: float16, bfloat16 or float32.
    scale_type: torch.dtype = torch.float16
    # A code's level is the code less this, unless one of the next two says otherwise.
    zero: int = 0
    # The level of each 4-bit code. They fit in int8.
    levels: tuple[int, ...] = ()
    # Codes are the bits of float8_e4m3fn.
    is_float8: bool = False
    has_offsets: bool = False
    # The inputs that share a step: 16 or 32. Zero if there are no steps.
    group: int = 0
    # Steps are from 0 to 15, so that a group's two fit in one byte.
    has_small_steps: bool = False


class Blocks(NamedTuple):
    """Some rows of a quantized matrix, with a byte for each code."""

    # uint8 [rows, columns]
    codes: Tensor
    # [rows, columns / block]
    scales: Tensor
    offsets: Tensor | None = None
    # int8 [rows, columns / group]
    scale_steps: Tensor | None = None
    offset_steps: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Blocks":
        return Blocks._make(None if each is None else change(each) for each in self)

    @staticmethod
    def joined(runs: Sequence["Blocks"]) -> "Blocks":
        if len(runs) == 1:
            return runs[0]
        return Blocks._make(None if each[0] is None else torch.cat(each) for each in zip(*runs, strict=True))


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix [outputs, inputs] that stays in its file until its rows are read, a few at a time."""

    form: Form
    shape: tuple[int, int]
    # From the first row and the end. Several threads may call it at once.
    read: Callable[[int, int], Blocks]
    # int32: the input that each stored column multiplies, or -1 for a column of padding. With None, the columns are
    # the inputs in order, and then any padding that fills the last block.
    order: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[1] + -self.shape[1] % self.form.block if self.order is None else len(self.order)

    def __getitem__(self, rows: slice) -> "Quantized":
        own = range(len(self))[rows]

        def read(first: int, end: int) -> Blocks:
            return self.read(own[first], own[end - 1] + 1).map(lambda each: each[:: own.step])

        return dataclasses.replace(self, shape=(len(own), self.shape[1]), read=read)

    def with_inputs(self, inputs: slice) -> "Quantized":
        """Keeps each block that has one of these inputs. Its other columns become padding."""
        start, stop, _ = inputs.indices(self.shape[1])
        order = torch.arange(self.columns, dtype=torch.int32) if self.order is None else self.order
        order = torch.where((order >= start) & (order < stop), order - start, -1).view(-1, self.form.block)
        kept = (order >= 0).any(1)

        def read(first: int, end: int) -> Blocks:
            return self.read(first, end).map(lambda each: each.unflatten(1, (len(kept), -1))[:, kept].flatten(1))

        order = order[kept].flatten()
        is_plain = torch.equal(order, torch.arange(stop - start, dtype=torch.int32))
        return Quantized(self.form, (len(self), stop - start), read, None if is_plain else order)

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs]."""
        whole = torch.empty(self.shape)
        for rows in row_runs(len(self), self.columns):
            stored = widen(self.read(rows.start, rows.stop), self.form)
            if self.order is None:
                whole[rows] = stored[:, : self.shape[1]]
            else:
                whole[rows, self.order[self.order >= 0]] = stored[:, self.order >= 0]
        return whole


Matrix = Tensor | Quantized


def dense(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix


def row_runs(rows: int, columns: int, multiple: int = 1) -> list[slice]:
    """Parts of a matrix that are small enough to work on in the processor's cache."""
    size = max(_WEIGHTS_AT_ONCE // columns // multiple, 1) * multiple
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def widen(blocks: Blocks, form: Form) -> Tensor:
    """float32 [rows, columns]."""
    if form.is_float8:
        levels = blocks.codes.view(torch.float8_e4m3fn).float()
    elif form.levels:
        levels = torch.tensor(form.levels, dtype=torch.float32)[blocks.codes.int()]
    else:
        levels = blocks.codes.float() - form.zero

    def spread(of_blocks: Tensor, steps: Tensor | None) -> Tensor:
        wide = of_blocks.float().repeat_interleave(form.block, 1)
        return wide if steps is None else wide * steps.repeat_interleave(form.group, 1)

    weights = levels * spread(blocks.scales, blocks.scale_steps)
    return weights if blocks.offsets is None else weights - spread(blocks.offsets, blocks.offset_steps)


def round_to_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks lie along the last axis. Gives their levels plus 128, and a bfloat16 scale for each."""
    # The margin keeps the peak within 127 steps once the scale is rounded to bfloat16.
    scales = (blocks.abs().amax(-1, keepdim=True) * (1.004 / 127)).clamp(min=1e-30).bfloat16()
    return ((blocks / scales).round() + 128).to(torch.uint8), scales[..., 0]


def as_int8(matrix: Matrix) -> Quantized:
    """Rounds each block of 32 weights to 255 levels."""
    form = Form(bits=8, block=32, scale_type=torch.bfloat16, zero=128)

    def read(first: int, end: int) -> Blocks:
        rows = dense(matrix[first:end]).float()
        codes, scales = round_to_int8(F.pad(rows, (0, -rows.shape[1] % form.block)).unflatten(1, (-1, form.block)))
        return Blocks(codes.flatten(1), scales)

    return Quantized(form, (matrix.shape[0], matrix.shape[1]), read)


def stored_alike(one: Matrix, other: Matrix) -> bool:
    """Whether `stack` can take both."""
    if not (isinstance(one, Quantized) and isinstance(other, Quantized)):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if one.order is None or other.order is None:
        return one.form == other.form and one.order is other.order
    return one.form == other.form and torch.equal(one.order, other.order)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of each in turn."""
    if len(matrices) == 1:
        return matrices[0]
    parts = [each for each in matrices if isinstance(each, Quantized)]
    if not parts:
        return torch.cat([dense(each) for each in matrices])

    def read(first: int, end: int) -> Blocks:
        runs = []
        for part in parts:
            if first < len(part) and end > 0:
                runs.append(part.read(max(first, 0), min(end, len(part))))
            first, end = first - len(part), end - len(part)
        return Blocks.joined(runs)

    return dataclasses.replace(parts[0], shape=(sum(map(len, parts)), parts[0].shape[1]), read=read)
