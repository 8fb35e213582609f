"""Reads log-probabilities from rows of scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine_service.device.reductions import top_in_order
from engine_service.device.transfer import Download, upload
from engine_service.output.stream import Logprobs


def alternatives(values: NDArray[Any], tokens: NDArray[Any], count: int) -> list[tuple[int, float]]:
    """One row of `top_in_order`, without forbidden tokens."""
    pairs = zip(tokens[:count].tolist(), values[:count].tolist(), strict=True)
    return [(token, value) for token, value in pairs if value > -np.inf]


def read_logprobs(logits: Tensor, tokens: list[int], count: int) -> list[Logprobs]:
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, upload(tokens, logits)[:, None])
    chosen, values, ids = Download([own, *top_in_order(logprobs, count)]).wait()
    return [
        Logprobs(token, float(chosen[row, 0]), alternatives(values[row], ids[row], count))
        for row, token in enumerate(tokens)
    ]
