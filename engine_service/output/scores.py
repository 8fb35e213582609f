"""Reductions over rows of scores, and their copy to the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.output.stream import Logprobs

_GROUP = 64
_Pick = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def to_host(*tensors: Tensor) -> list[NDArray[Any]]:
    """From a GPU in a single copy, as each one waits for the device."""
    if not tensors or not tensors[0].is_cuda:
        return [tensor.numpy() for tensor in tensors]
    # Token ids and float32 values are both exact in float64.
    joined = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu().numpy()
    parts = np.split(joined, np.cumsum([tensor.numel() for tensor in tensors[:-1]]))
    return [
        part.reshape(tensor.shape).astype(np.float32 if tensor.is_floating_point() else np.int64)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score and its first place. A NaN counts as highest."""
    if scores.is_cuda:
        values, places = scores.max(-1)
        return values, places
    # numpy's argmax is vectorised, and torch's is not.
    array = scores.numpy()
    found = array.argmax(-1)
    return torch.from_numpy(array[np.arange(len(array)), found]), torch.from_numpy(found)


def top(scores: Tensor, count: int, pick: _Pick = torch.topk) -> tuple[Tensor, Tensor]:
    """As `topk`, but several times quicker: the best entries lie in the groups that have the best peaks."""
    rows, width = scores.shape
    groups = width // _GROUP
    if not 0 < count * 4 <= groups:
        values, places = pick(scores, min(count, width))
        return values, places
    peaks = scores[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(-1)
    starts = pick(peaks, count)[1].sort().values * _GROUP
    places = (starts[..., None] + torch.arange(_GROUP, device=scores.device)).flatten(1)
    if width % _GROUP:
        places = torch.cat([places, torch.arange(groups * _GROUP, width, device=scores.device).expand(rows, -1)], dim=1)
    values, order = pick(scores.gather(1, places), count)
    return values, places.gather(1, order)


def top_in_order(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `top`, but ties go to the lower place, so that the first few are the same whatever `count` is."""
    return top(scores, count, _topk_in_order if count else torch.topk)


def _topk_in_order(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # A float's bits, less its sign, order as its magnitude does. NaN counts as highest.
    magnitudes = scores.abs().view(torch.int32).long()
    keys = torch.where(scores < 0, -magnitudes, magnitudes) * scores.shape[1]
    places = keys.sub_(torch.arange(scores.shape[1], device=scores.device)).topk(count).indices
    return scores.gather(1, places), places


def alternatives(values: NDArray[Any], tokens: NDArray[Any], count: int) -> list[tuple[int, float]]:
    """One row of `top_in_order`, without forbidden tokens."""
    pairs = zip(tokens[:count].tolist(), values[:count].tolist(), strict=True)
    return [(token, value) for token, value in pairs if value > -np.inf]


def read_logprobs(logits: Tensor, tokens: list[int], count: int) -> list[Logprobs]:
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    chosen, values, ids = to_host(own, *top_in_order(logprobs, count))
    return [
        Logprobs(token, float(chosen[row, 0]), alternatives(values[row], ids[row], count))
        for row, token in enumerate(tokens)
    ]
