"""Compiles a model's layers into a native program: one call runs them all, for any number of rows."""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """An operator, and its activations by the name of their field. In a trace they are meta tensors."""

    # A native operator, or a function that changes its input in place.
    op: ctypes.Structure | Callable[[Tensor], object]
    activations: dict[str, Tensor]


class Program:
    def __init__(self, library: ctypes.CDLL, calls: list[Call], source: Tensor, result: Tensor, max_rows: int) -> None:
        self._library, self._calls = library, calls
        self._buffers = _place_activations(calls, source, result, max_rows)
        self._input, self._output = self._buffers[id(source)], self._buffers[id(result)]
        self._parts: list[Callable[[int], object]] = []
        for is_native, run in itertools.groupby(calls, lambda call: isinstance(call.op, ctypes.Structure)):
            part = list(run)
            self._parts += [self._native(part)] if is_native else map(self._python, part)

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        self._input[:rows] = hidden
        for part in self._parts:
            part(rows)
        return self._output[:rows]

    def _native(self, calls: list[Call]) -> Callable[[int], object]:
        addresses = [ctypes.addressof(call.op) for call in calls if isinstance(call.op, ctypes.Structure)]
        return functools.partial(self._library.tandem_run, (ctypes.c_void_p * len(calls))(*addresses), len(calls))

    def _python(self, call: Call) -> Callable[[int], object]:
        function, buffer = call.op, self._buffers[id(call.activations["input"])]
        assert callable(function)
        return lambda rows: function(buffer[:rows])


def _place_activations(calls: list[Call], source: Tensor, result: Tensor, max_rows: int) -> dict[int, Tensor]:
    """Gives each activation a buffer, reusing those whose last reader has run, so that they stay in cache."""
    last_use = {id(value): rank for rank, call in enumerate(calls) for value in call.activations.values()}
    last_use[id(result)] = len(calls)
    buffers = {id(source): torch.empty(max_rows, source.shape[1])}
    spare: defaultdict[int, list[Tensor]] = defaultdict(list)
    for rank, call in enumerate(calls):
        for name, value in call.activations.items():
            if name == "output" and id(value) not in buffers:
                width = value.shape[1]
                buffers[id(value)] = spare[width].pop() if spare[width] else torch.empty(max_rows, width)
            elif id(value) not in buffers:
                raise TypeError("a compiled step can only hold calls of Kernels, but it also computes with torch")
            if isinstance(call.op, ctypes.Structure):
                setattr(call.op, name, buffers[id(value)].data_ptr())
        for key in {id(value) for value in call.activations.values() if last_use[id(value)] == rank}:
            spare[buffers[key].shape[1]].append(buffers[key])
    return buffers
