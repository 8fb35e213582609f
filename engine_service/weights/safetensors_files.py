"""Weights in safetensors files.

The library parses a file's whole header each time that it opens it, and a mixture's file may list 100,000 tensors. It
cannot be kept open either, as the pages of a file that stays mapped count as resident memory. So it only checks files.
"""

import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_service.weights.source import WeightSource, damaged

_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
# Small tensors that are held at once share a mapping, or a layer of experts could use up the address space.
_BYTES_A_MAPPING = 2**25


class SafetensorsFiles(WeightSource):
    filename = "model.safetensors"

    def __init__(self, files: list[Path]) -> None:
        # Of each file: its header, and where that ends.
        self._headers: dict[Path, tuple[dict[str, Any], int]] = {}
        self._mappings: weakref.WeakValueDictionary[tuple[Path, int], Any] = weakref.WeakValueDictionary()
        super().__init__(files)

    def _names_in(self, file: Path) -> list[str]:
        with _opened(file) as tensors, file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            self._headers[file] = json.loads(stream.read(length)), stream.tell()
            return list(tensors.keys())

    def _read(self, file: Path, name: str) -> Tensor:
        header, data_start = self._headers[file]
        start, end = (data_start + offset for offset in header[name]["data_offsets"])
        dtype = _TYPES.get(header[name]["dtype"])
        if dtype is None or start % dtype.itemsize:
            with _opened(file) as tensors:
                tensor: Tensor = tensors.get_tensor(name)
            return tensor
        if (size := file.stat().st_size) < end:
            raise damaged(file, "it was truncated while it was being read")
        key = file, start // _BYTES_A_MAPPING
        mapping: Any = self._mappings.get(key)
        if mapping is None:
            mapping = self._mappings[key] = torch.UntypedStorage.from_file(str(file), False, size)
        return torch.empty(0, dtype=torch.uint8).set_(mapping)[start:end].view(dtype).view(header[name]["shape"])


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """A sound header may still name a type that torch lacks, which shows only once that tensor is read."""
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise damaged(file, error) from error
