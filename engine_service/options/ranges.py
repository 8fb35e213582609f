"""Checks each option's value by itself, against its entry in the table and the server's limits."""

from collections.abc import Collection, Iterable
from typing import Any

from tandem.errors import FieldError
from tandem.options.codec import TYPES
from tandem.options.table import ANY, ENTRIES, POSITIVE, Range
from tandem.settings.limits import RequestLimits


def check_values(values: dict[str, Any], vocab_size: int, limits: RequestLimits) -> None:
    """`values` are the options that a request, or a model, sets."""
    for name, value in values.items():
        field, entry = f"config.{name}", ENTRIES[name]
        # A list of ids with no limit of its own need not be longer than the vocabulary.
        most = getattr(limits, entry.limit) if entry.limit else vocab_size
        if entry.range is not None:
            check_range(field, value, entry.range._replace(high=most) if entry.limit else entry.range)
        if entry.is_token_id:
            check_ids(field, [value], vocab_size)
        match TYPES[name]:
            case "TokenIds":
                check_count(field, len(value), "ids", most)
                check_ids(field, value, vocab_size)
            case "TokenSequences":
                _check_sequences(field, value, vocab_size, most)
            case "SequenceBiases":
                _check_sequences(field, [ids for ids, _ in value], vocab_size, most)
                for _, bias in value:
                    check_range(f"{field}.bias", bias, ANY)
            case "DecayPenalty":
                check_range(f"{field}.start_index", value[0], Range(0))
                check_range(f"{field}.decay_factor", value[1], POSITIVE)
            case "Strings":
                check_count(field, len(value), "strings", most)
                _check_strings(field, value, limits.max_stop_string_bytes)
            case "repeated Plugin":
                check_count(field, len(value), "plugins", most)
            case "EarlyStopping" if value is None:
                raise FieldError(field, "got an unknown value; must be WHEN_FULL, HEURISTIC or NEVER")
            case "Constraint" if value is None:
                raise FieldError(field, "is empty; set json_schema, regex, grammar, gbnf or choices")


def check_range(field: str, value: float, allowed: Range) -> None:
    if not allowed.holds(value):
        raise FieldError(field, f"got {value}; must be {allowed.describe(with_largest=isinstance(value, float))}")


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(token for token in ids if not 0 <= token < vocab_size)
        raise FieldError(field, f"got token id {wrong}; ids must be from 0 to {vocab_size - 1}")


def check_count(field: str, count: int, what: str, most: int) -> None:
    if count > most:
        raise FieldError(field, f"got {count} {what}; the limit is {most}")


def _check_sequences(field: str, sequences: Collection[Collection[int]], vocab_size: int, most_ids: int) -> None:
    check_count(field, sum(map(len, sequences)), "ids", most_ids)
    for ids in sequences:
        if not ids:
            raise FieldError(field, "got an empty sequence; each must hold at least one id")
        check_ids(field, ids, vocab_size)


def _check_strings(field: str, strings: Iterable[str], most_bytes: int) -> None:
    for string in strings:
        if not string:
            raise FieldError(field, "got an empty string; each must hold at least one character")
        check_count(field, len(string.encode()), "bytes in one string", most_bytes)
