"""Copies between the host and the device.

torch waits for a GPU to finish all that it has been given whenever it reads or writes the host's ordinary memory:
in `new_tensor`, `tolist` and `cpu`, and for an index that is a list. Code on a step's path uses these instead.
"""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Any, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Puts numbers, in lists or an array, on the device of another tensor."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else tensor


def column_of(values: Iterable[float], beside: Tensor) -> Tensor:
    """A float32 for each row."""
    return upload(list(values), beside, torch.float32)[:, None]


def rows_at(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor[upload(rows, tensor)]


class Download:
    """Starts to copy tensors to the host. Work that is launched later may overwrite them, and is not waited for."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        sources = list(tensors)
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in sources]
        self._arrived = torch.cuda.Event() if any(tensor.is_cuda for tensor in sources) else None
        if self._arrived is not None:
            self._arrived.record()

    def wait(self) -> list[NDArray[Any]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [copy.numpy() for copy in self._copies]
