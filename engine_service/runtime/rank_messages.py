"""What the first rank tells the others, as broadcasts of flat tensors. Nothing in them is code or a pickle.

A message is a header of its parts' lengths, and then the parts end to end. A step's tensors follow on their device.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from torch import Tensor

from tandem.settings.engine import EngineSettings

Argument = Tensor | int | None

STORAGE_METHODS = ("copy", "secure", "prepare", "give_back", "save", "restore")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)


class Sizes(NamedTuple):
    """The first message. Each rank answers it with its `Readiness`."""

    cache_tokens: int
    max_rows: int
    max_table_entries: int


class Readiness(BaseModel):
    # Why the rank cannot start.
    problem: str | None = None
    version: str
    settings: EngineSettings
    weights_digest: str = ""


class Orders(NamedTuple):
    """Every later message. The changes to the cache come first, and then the step, if there is one."""

    # For each call: its place in STORAGE_METHODS, how many arguments it has, and those.
    storage_calls: NDArray[np.int32]
    # A snapshot of the step's `RowBuffers`; empty if there is no step.
    buffers: NDArray[np.int32]
    # What `describe_arguments` wrote.
    arguments: NDArray[np.int32]


class _Kind(IntEnum):
    NONE = 0
    NUMBER = 1
    TENSOR = 2


def send(*parts: ArrayLike) -> None:
    arrays = [np.asarray(part, np.int32) for part in parts]
    dist.broadcast(torch.tensor([len(array) for array in arrays]), 0)
    dist.broadcast(torch.from_numpy(np.concatenate(arrays)), 0)


def receive(parts: int) -> list[NDArray[np.int32]]:
    lengths = torch.empty(parts, dtype=torch.int64)
    dist.broadcast(lengths, 0)
    body = torch.empty(int(lengths.sum()), dtype=torch.int32)
    dist.broadcast(body, 0)
    return [part.numpy() for part in body.split(lengths.tolist())]


def exchange_readiness(own: Readiness) -> list[Readiness]:
    """Every rank calls this, and gets all ranks' in order."""
    written = own.model_dump_json().encode()
    longest = torch.tensor(len(written))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = bytearray(written.ljust(int(longest)))
    found = [torch.empty(len(padded), dtype=torch.uint8) for _ in range(dist.get_world_size())]
    dist.all_gather(found, torch.frombuffer(padded, dtype=torch.uint8))
    return [Readiness.model_validate_json(each.numpy().tobytes()) for each in found]


def write_storage_call(method: str, arguments: Sequence[int]) -> list[int]:
    return [STORAGE_METHODS.index(method), len(arguments), *arguments]


def read_storage_calls(written: NDArray[np.int32]) -> Iterator[tuple[str, list[int]]]:
    numbers = iter(written.tolist())
    for method in numbers:
        yield STORAGE_METHODS[method], _counted(numbers)


def describe_arguments(arguments: Sequence[Argument]) -> list[int]:
    numbers: list[int] = []
    for argument in arguments:
        if argument is None:
            numbers += [_Kind.NONE]
        elif isinstance(argument, Tensor):
            numbers += [_Kind.TENSOR, _DTYPES.index(argument.dtype), argument.ndim, *argument.shape]
        else:
            numbers += [_Kind.NUMBER, argument]
    return numbers


def send_tensors(arguments: Sequence[Argument]) -> None:
    """On a GPU this only joins the stream's queue, so a tensor may be one that an unfinished step will write."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            dist.broadcast(argument.contiguous(), 0)


def receive_arguments(description: NDArray[np.int32], device: torch.device) -> list[Argument]:
    arguments: list[Argument] = []
    numbers = iter(description.tolist())
    for kind in numbers:
        if kind == _Kind.TENSOR:
            dtype = _DTYPES[next(numbers)]
            tensor = torch.empty(_counted(numbers), dtype=dtype, device=device)
            dist.broadcast(tensor, 0)
            arguments.append(tensor)
        else:
            arguments.append(next(numbers) if kind == _Kind.NUMBER else None)
    return arguments


def _counted(numbers: Iterator[int]) -> list[int]:
    return list(islice(numbers, next(numbers)))
