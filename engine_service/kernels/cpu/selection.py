"""Selection on a CPU. `native/selection.h` has the kernels."""

import ctypes
from array import array

import numpy as np
import torch
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.device.tally import Penalized


class CpuSelector(Selector):
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        # numpy's argmax is vectorised, and torch's is not.
        values = scores.numpy()
        places = values.argmax(-1)
        return torch.from_numpy(values[np.arange(len(values)), places]), torch.from_numpy(places)

    def penalize(self, scores: Tensor, rows: list[Penalized]) -> None:
        tallies, amounts = array("q"), array("d")
        for row, tally, penalties in rows:
            tallies.append(row)
            tallies.extend(tally.entries.buffer_info())
            amounts.extend(penalties)
        self._library.tandem_penalize(*_matrix(scores), _address(tallies), _address(amounts), len(rows))

    def cut_tail(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        limits, least = array("f", masses), array("i", keep)
        self._library.tandem_cut_tail(*_matrix(scores), _address(limits), _address(least))

    def keep_typical(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        limits, least = array("f", masses), array("i", keep)
        self._library.tandem_keep_typical(*_matrix(scores), _address(limits), _address(least))


def _matrix(scores: Tensor) -> tuple[ctypes.c_void_p, int, int]:
    if scores.dtype != torch.float32 or not scores.is_contiguous():
        raise ValueError("scores must be contiguous rows of float32")
    return ctypes.c_void_p(scores.data_ptr()), len(scores), scores.shape[1]


def _address(values: "array[int] | array[float]") -> ctypes.c_void_p:
    return ctypes.c_void_p(values.buffer_info()[0])
