"""Chooses an engine: the one likeliest to have a prompt's prefix cached, unless it is much busier than another."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Protocol, TypeVar

from cachetools import LRUCache

from tandem.v1.inputs_pb2 import ProcessorInputs

# A shorter prefix fills no block of the cache.
_SHORTEST_PREFIX = 16
_REMEMBERED_PREFIXES = 65536
# Affinity holds while an engine's load is within this factor of the lowest, plus this many requests.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4


class Candidate(Protocol):
    address: str

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def prefix_keys(inputs: ProcessorInputs, adapter: str = "") -> list[bytes]:
    """Names the prompt's first 16, 32, 64... tokens, within its salt and its adapter."""
    if inputs.HasField("encoder_decoder"):
        tokens, salt = inputs.encoder_decoder.encoder_prompt_token_ids, inputs.encoder_decoder.cache_salt
    else:
        tokens, salt = inputs.decoder_only.prompt_token_ids, inputs.decoder_only.cache_salt
    digest, keys = hashlib.blake2b((f"{adapter}\0{salt}" if adapter else salt).encode(), digest_size=8), []
    start, end = 0, _SHORTEST_PREFIX
    # The bound keeps an unchecked list of millions of ids from holding up the event loop.
    while end <= min(len(tokens), 2**16):
        digest.update(array("i", tokens[start:end]))
        keys.append(digest.digest())
        start, end = end, end * 2
    return keys


class Router:
    def __init__(self) -> None:
        self._homes: LRUCache[bytes, str] = LRUCache(_REMEMBERED_PREFIXES)
        self._turn = 0

    def choose(self, engines: Sequence[C], keys: list[bytes]) -> C:
        # Equally idle engines take turns.
        self._turn += 1
        start = self._turn % len(engines)
        chosen = min([*engines[start:], *engines[:start]], key=lambda engine: engine.load)
        if keys:
            home = self._home(engines, keys)
            if home.load <= chosen.load * _LOAD_FACTOR + _LOAD_SLACK:
                chosen = home
            for key in keys:
                self._homes[key] = chosen.address
        return chosen

    def _home(self, engines: Sequence[C], keys: list[bytes]) -> C:
        by_address = {engine.address: engine for engine in engines}
        for key in reversed(keys):
            if (known := by_address.get(self._homes.get(key, ""))) is not None:
                return known
        # Rendezvous hashing: preprocessors that share no state still send a new prefix to the same engine.
        return max(engines, key=lambda engine: hashlib.blake2b(engine.address.encode(), key=keys[0]).digest())
