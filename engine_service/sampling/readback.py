"""Brings a selection's results to the host."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from engine_service.output.scores import to_host
from engine_service.sampling.item import Item


class Reader(NamedTuple):
    """Work that is put off until the device has computed `tensors`. `use` gets them as arrays."""

    items: list[Item]
    use: Callable[..., None]
    tensors: tuple[Tensor, ...]


def read_back(readers: list[Reader]) -> None:
    """In a single copy, as each one waits for the device."""
    arrays = iter(to_host(*(tensor for reader in readers for tensor in reader.tensors)) if readers else ())
    for reader in readers:
        own = [next(arrays) for _ in reader.tensors]
        try:
            reader.use(*own)
        except Exception as error:
            for item in reader.items:
                item.error = item.error or error
