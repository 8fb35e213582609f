"""Reads a request's options so that a long list is expanded once, however many requests of a batch repeat it."""

import threading
from typing import Any

import cachetools

from engine_service.options.long_lists import LongList
from engine_service.options.ranges import check_count, check_values
from tandem.options.codec import TYPES, read_config, write_config
from tandem.options.table import ENTRIES
from tandem.settings.limits import RequestLimits
from tandem.v1.config_pb2 import GenerationConfig

# For each type of list: the field that holds its items, and what its limit counts.
_LISTS = {
    "TokenIds": ("ids", "ids"),
    "TokenSequences": ("values", "sequences"),
    "SequenceBiases": ("values", "sequences"),
    "Strings": ("values", "strings"),
}
_LONG_BYTES = 2048
# The most that the lists which are remembered take, once expanded.
_KEPT_BYTES = 96 * 2**20
# How many times larger a list then is. An id that an automaton follows takes far more, though it be one byte as sent.
_GROWTH, _BYTES_A_FOLLOWED_ID = 20, 300


def write_options(values: dict[str, Any], config: GenerationConfig) -> None:
    long = {name: value for name, value in values.items() if isinstance(value, LongList)}
    config.CopyFrom(write_config(values | dict.fromkeys(long)))
    for value in long.values():
        config.MergeFromString(value.message)


class OptionReader:
    """Safe to call from many threads."""

    def __init__(self, vocab_size: int, limits: RequestLimits) -> None:
        self._vocab_size, self._limits = vocab_size, limits
        self._known = cachetools.LRUCache[bytes, LongList](_KEPT_BYTES, getsizeof=lambda value: value.nbytes)
        self._lock = threading.Lock()

    def read(self, config: GenerationConfig) -> dict[str, Any]:
        """The options that the message sets, each checked by itself."""
        long = {}
        for field, value in config.ListFields():
            if TYPES[field.name] in _LISTS and value.ByteSize() >= _LONG_BYTES:
                long[field.name] = self._long_list(field.name, value)
        requested = read_config(config, known=long)
        check_values({name: requested[name] for name in requested if name not in long}, self._vocab_size, self._limits)
        return requested

    def _long_list(self, name: str, value: Any) -> LongList:
        (items, what), limit = _LISTS[TYPES[name]], ENTRIES[name].limit
        most = getattr(self._limits, limit) if limit else self._vocab_size
        check_count(f"config.{name}", len(getattr(value, items)), what, most)
        alone = GenerationConfig(**{name: value})
        message = alone.SerializeToString()
        with self._lock:
            if (found := self._known.get(message)) is not None:
                return found
        followed_ids = sum(len(each.ids) for each in value.values) if what == "sequences" else 0
        check_count(f"config.{name}", followed_ids, "ids", most)
        found = LongList(read_config(alone)[name])
        check_values({name: found}, self._vocab_size, self._limits)
        found.message, found.derived = message, {}
        found.nbytes = max(_GROWTH * len(message), _BYTES_A_FOLLOWED_ID * followed_ids)
        if found.nbytes <= _KEPT_BYTES:
            with self._lock:
                self._known[message] = found
        return found
