"""Reductions over rows of scores, and their copy to the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.output.stream import Logprobs

_GROUP = 64


def to_host(*tensors: Tensor) -> list[NDArray[Any]]:
    """From a GPU in a single copy, as each one waits for the device."""
    if not tensors[0].is_cuda:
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


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, but several times quicker: the best entries lie in the groups that have the best peaks."""
    rows, width = scores.shape
    groups = width // _GROUP
    if not 0 < count * 4 <= groups:
        values, places = scores.topk(min(count, width))
        return values, places
    peaks = scores[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(-1)
    starts = peaks.topk(count, sorted=False).indices * _GROUP
    places = (starts[..., None] + torch.arange(_GROUP, device=scores.device)).flatten(1)
    if width % _GROUP:
        places = torch.cat([places, torch.arange(groups * _GROUP, width, device=scores.device).expand(rows, -1)], dim=1)
    values, order = scores.gather(1, places).topk(count)
    return values, places.gather(1, order)


def alternatives(values: NDArray[Any], tokens: NDArray[Any], count: int) -> list[tuple[int, float]]:
    """One row of `top`, without forbidden tokens. Ties go by id, so that the order is the same in any batch."""
    pairs = zip(tokens[:count].tolist(), values[:count].tolist(), strict=True)
    return sorted((pair for pair in pairs if pair[1] > -np.inf), key=lambda pair: (-pair[1], pair[0]))


def read_logprobs(logits: Tensor, tokens: list[int], count: int) -> list[Logprobs]:
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    chosen, values, ids = to_host(own, *top(logprobs, count))
    return [
        Logprobs(token, float(chosen[row, 0]), alternatives(values[row], ids[row], count))
        for row, token in enumerate(tokens)
    ]
