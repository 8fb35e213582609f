"""Compiles a model's layers into a native program: one call runs them all, for any number of rows."""

import ctypes
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """An operator, and its activations by the name of their field. In a trace they are meta tensors."""

    op: ctypes.Structure
    activations: dict[str, Tensor]


class Program:
    def __init__(self, library: ctypes.CDLL, calls: list[Call], source: Tensor, result: Tensor, max_rows: int) -> None:
        self._library, self._calls = library, calls
        self._ops = (ctypes.c_void_p * len(calls))(*(ctypes.addressof(call.op) for call in calls))
        self._buffers = _place_activations(calls, source, result, max_rows)
        self._input, self._output = self._buffers[id(source)], self._buffers[id(result)]

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        self._input[:rows] = hidden
        self._library.tandem_run(self._ops, len(self._ops), rows)
        return self._output[:rows]


def _place_activations(calls: list[Call], source: Tensor, result: Tensor, max_rows: int) -> dict[int, Tensor]:
    """Gives each activation a buffer, reusing those whose last reader has run, so that they stay in cache."""
    last_use = {id(value): rank for rank, call in enumerate(calls) for value in call.activations.values()}
    last_use[id(result)] = len(calls)
    buffers = {id(source): torch.empty(max_rows, source.shape[1])}
    spare: defaultdict[int, list[Tensor]] = defaultdict(list)
    for rank, call in enumerate(calls):
        for name, value in call.activations.items():
            if name == "output":
                width = value.shape[1]
                buffers[id(value)] = spare[width].pop() if spare[width] else torch.empty(max_rows, width)
            elif id(value) not in buffers:
                raise TypeError("a compiled step can only hold calls of Kernels, but it also computes with torch")
            setattr(call.op, name, buffers[id(value)].data_ptr())
        for key in {id(value) for value in call.activations.values() if last_use[id(value)] == rank}:
            spare[buffers[key].shape[1]].append(buffers[key])
    return buffers
