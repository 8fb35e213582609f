"""Reads the tensors of GGUF files, by rows. Nothing is mapped, as mapped pages would count as resident memory."""

import logging
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from engine_service.kernels.quantized import Blocks, Matrix, Quantized, row_runs
from engine_service.weights.gguf.blocks import BLOCK_TYPES, Bytes
from engine_service.weights.gguf.expected import Order
from engine_service.weights.gguf.matching import match_tensors
from engine_service.weights.source import WeightSource, damaged
from tandem.gguf.header import Header, StoredTensor

logger = logging.getLogger(__name__)

_FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


class GgufFiles(WeightSource):
    def __init__(self, header: Header, config: Any) -> None:
        self._tensors = match_tensors(header, config)
        super().__init__(header.files)
        quantized = {name: each for name, each in header.tensors.items() if each.type not in _FLOAT_TYPES}
        widened = {name: each for name, each in quantized.items() if each.type not in BLOCK_TYPES}
        self.is_quantized = bool(quantized)
        self.widened_weights = sum(math.prod(each.shape) for each in widened.values())
        for name, each in widened.items():
            if not _can_dequantize(each.type):
                raise header.refusal(f"{name} has the type {each.type.name}, which the gguf package cannot dequantize")
        if widened:
            logger.warning(
                "The %s tensors of %s are widened on load (to int8, or to floats in half and exact precision), "
                "and take more memory than in the file",
                ", ".join(sorted({each.type.name for each in widened.values()})),
                header.files[0].name,
            )

    def read(self, name: str) -> Matrix:
        stored, expected = self._tensors[name]
        if stored.type not in BLOCK_TYPES or not expected.can_stay_quantized:
            return super().read(name)
        digest = xxhash.xxh3_128(stored.type.name.encode())
        for rows in row_runs(stored.rows, stored.row_bytes):
            digest.update(_stored_rows(stored, rows.start, rows.stop).data)
        self._name_of_hash.setdefault(digest.hexdigest(), name)
        form, shape = BLOCK_TYPES[stored.type].form, (stored.rows, stored.shape[-1])
        inputs = None
        if expected.column_order:
            # Blocks cannot be cut, so the kernels reorder the inputs instead.
            inputs = torch.from_numpy(expected.column_order(np.arange(shape[1])).argsort()).int()
        return Quantized(form, shape, lambda first, end: _blocks(name, stored, first, end, expected.row_order), inputs)

    def _names_in(self, file: Path) -> list[str]:
        return [name for name, (stored, _) in self._tensors.items() if stored.file == file]

    def _read(self, file: Path, name: str) -> Tensor:
        stored, expected = self._tensors[name]
        if stored.type in _FLOAT_TYPES:
            tensor = torch.from_numpy(_stored_rows(stored, 0, stored.rows)).view(_FLOAT_TYPES[stored.type])
        else:
            tensor = torch.empty(stored.rows, stored.shape[-1])
            for rows in row_runs(*tensor.shape):
                widened = quants.dequantize(_stored_rows(stored, rows.start, rows.stop), stored.type)
                tensor[rows] = torch.from_numpy(widened)
        tensor = tensor.view(stored.shape)
        if expected.row_order:
            tensor = tensor[expected.row_order(np.arange(len(tensor)))]
        if expected.column_order:
            tensor = tensor[:, expected.column_order(np.arange(tensor.shape[1]))]
        if expected.is_convolution:
            tensor = tensor.unsqueeze(1)
        if expected.is_rate:
            if not (tensor <= 0).all():
                raise damaged(file, f"the rates of decay that stand for {name} must not be positive")
            tensor = tensor.float().neg().log()
        if expected.has_one_added:
            tensor = tensor.float() - 1
        return tensor.T if expected.is_transposed else tensor


@cache
def _can_dequantize(kind: Type) -> bool:
    try:
        quants.dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _blocks(name: str, stored: StoredTensor, first: int, end: int, order: Order | None) -> Blocks:
    blocks = BLOCK_TYPES[stored.type].unpack(_rows(stored, first, end, order))
    if not all(each is None or each.isfinite().all() for each in (blocks.scales, blocks.offsets)):
        raise damaged(stored.file, f"{name} has scales that are not finite")
    return blocks


def _rows(stored: StoredTensor, first: int, end: int, order: Order | None) -> Bytes:
    """In transformers' order."""
    if order is None:
        return _stored_rows(stored, first, end)
    places = order(np.arange(first, end))
    rising = np.sort(places)
    runs = np.split(rising, np.flatnonzero(np.diff(rising) > 1) + 1)
    rows = np.concatenate([_stored_rows(stored, int(run[0]), int(run[-1]) + 1) for run in runs])
    return rows.take(rising.searchsorted(places), axis=0)


def _stored_rows(stored: StoredTensor, first: int, end: int) -> Bytes:
    rows = np.empty((end - first, stored.row_bytes), np.uint8)
    # Opened anew each time, so that threads share no position.
    with stored.file.open("rb") as stream:
        stream.seek(stored.offset + first * stored.row_bytes)
        if stream.readinto(rows.data) != rows.size:
            raise damaged(stored.file, "it was truncated while it was being read")
    return rows
