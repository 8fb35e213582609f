"""Checks each option's value by itself."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tandem.errors import FieldError
from tandem.settings.limits import RequestLimits

# Arithmetic is float32, and leaves room to multiply a logit by any of these.
_LARGEST = 1e30


class _Range(NamedTuple):
    low: float
    high: float = _LARGEST
    above_low: bool = False
    below_high: bool = False

    def check(self, field: str, value: float) -> None:
        above = value > self.low if self.above_low else value >= self.low
        below = value < self.high if self.below_high else value <= self.high
        if not (above and below):
            low = f"{'above' if self.above_low else 'at least'} {self.low:g}"
            high = f"{'below' if self.below_high else 'at most'} {self.high:g}"
            unbounded = self.high == _LARGEST and isinstance(value, int)
            raise FieldError(field, f"got {value}; must be {low}" + ("" if unbounded else f" and {high}"))


_ANY = _Range(-_LARGEST)
_POSITIVE = _Range(1 / _LARGEST)
_RANGES = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "min_length", "max_time", "temperature", "top_k"), _Range(0)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "prompt_lookup_num_tokens"), _Range(0)),
    **dict.fromkeys(("max_length", "num_assistant_tokens"), _Range(1)),
    **dict.fromkeys(("top_p", "min_p", "assistant_confidence_threshold"), _Range(0, 1)),
    **dict.fromkeys(("top_h", "typical_p"), _Range(0, 1, above_low=True)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), _Range(0, 1, below_high=True)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), _POSITIVE),
    **dict.fromkeys(("guidance_scale", "presence_penalty", "frequency_penalty"), _ANY),
    # A length to this power must stay finite.
    "length_penalty": _Range(-50, 50),
    "max_matching_ngram_size": _Range(1, 64),
}
_ID_LISTS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")


def check_between(field: str, value: float, low: float, high: float) -> None:
    _Range(low, high).check(field, value)


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(token for token in ids if not 0 <= token < vocab_size)
        raise FieldError(field, f"got token id {wrong}; ids must be from 0 to {vocab_size - 1}")


def check_values(values: dict[str, Any], vocab_size: int, limits: RequestLimits) -> None:
    """`values` are the options that a request sets."""
    for name, value in values.items():
        field = f"config.{name}"
        if name in _RANGES:
            _RANGES[name].check(field, value)
        elif name in ("num_beams", "num_return_sequences"):
            check_between(field, value, 1, limits.max_sequences)
        elif name in _ID_LISTS:
            _check_count(field, len(value), "ids", limits.max_eos_tokens if name == "eos_token_id" else vocab_size)
            check_ids(field, value, vocab_size)
        elif name == "decoder_start_token_id":
            check_ids(field, [value], vocab_size)
        elif name == "bad_words_ids":
            _check_sequences(field, value, vocab_size, limits)
        elif name == "sequence_bias":
            _check_sequences(field, [ids for ids, _ in value], vocab_size, limits)
            for _, bias in value:
                _ANY.check(f"{field}.bias", bias)
        elif name == "exponential_decay_length_penalty":
            _Range(0).check(f"{field}.start_index", value[0])
            _POSITIVE.check(f"{field}.decay_factor", value[1])
        elif name == "stop_strings":
            _check_stop_strings(field, value, limits)
        elif name in ("logits_processors", "stopping_criteria"):
            _check_count(field, len(value), "plugins", limits.max_plugins)


def _check_count(field: str, count: int, what: str, most: int) -> None:
    if count > most:
        raise FieldError(field, f"got {count} {what}; the limit is {most}")


def _check_sequences(
    field: str, sequences: Collection[Collection[int]], vocab_size: int, limits: RequestLimits
) -> None:
    _check_count(field, sum(map(len, sequences)), "ids", limits.max_listed_tokens)
    for ids in sequences:
        if not ids:
            raise FieldError(field, "got an empty sequence; each must hold at least one id")
        check_ids(field, ids, vocab_size)


def _check_stop_strings(field: str, strings: Iterable[str], limits: RequestLimits) -> None:
    sizes = [len(string.encode()) for string in strings]
    _check_count(field, len(sizes), "strings", limits.max_stop_strings)
    _check_count(field, max(sizes, default=0), "bytes in one string", limits.max_stop_string_bytes)
    if 0 in sizes:
        raise FieldError(field, "got an empty string; each must hold at least one character")
