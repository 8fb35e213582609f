"""Works out, on the host, what a request's processors do to one row. `processing` applies that to the batch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from engine_service.cache.prompt import Prompt
from engine_service.options.options import Ids, Options
from engine_service.options.resolve import Lengths

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Continuations:
    """Finds the last tokens of those sequences whose other tokens end a history."""

    def __init__(self, sequences: Iterable[tuple[Ids, float]]) -> None:
        self._by_length: defaultdict[int, defaultdict[Ids, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        # Single tokens first, which is the order that transformers sums in.
        for ids, value in sorted(sequences, key=lambda sequence: len(sequence[0]) > 1):
            self._by_length[len(ids) - 1][ids[:-1]][ids[-1]] = value

    def after(self, history: list[int]) -> Iterator[dict[int, float]]:
        for length, by_prefix in self._by_length.items():
            if length <= len(history) and (found := by_prefix.get(tuple(history[len(history) - length :]))):
                yield found


class Rules:
    def __init__(self, options: Options, lengths: Lengths, prompt: Prompt) -> None:
        self._options, self._lengths = options, lengths
        self._prompt_length = len(prompt.tokens) if prompt.has_ids else 0
        # For a model with no encoder, transformers takes the prompt as the encoder's input.
        source = prompt.source or prompt
        self.source_ids = source.tokens if source.has_ids else []
        self._biases = _Continuations(options.sequence_bias)
        banned = [ids for ids in options.bad_words_ids if len(ids) > 1 or ids[0] not in options.eos_token_id]
        if size := options.encoder_no_repeat_ngram_size:
            banned += [tuple(self.source_ids[start : start + size]) for start in range(len(self.source_ids) - size + 1)]
        self._banned = _Continuations((ids, 0.0) for ids in banned)
        self.forces_first = bool(options.forced_bos_token_id) and self._prompt_length == 1
        self.are_active = bool(
            (lengths.least and options.eos_token_id)
            or options.repetition_penalty != 1
            or options.encoder_repetition_penalty != 1
            or any((options.sequence_bias, banned, options.no_repeat_ngram_size))
            or any((options.presence_penalty, options.frequency_penalty, options.exponential_decay_length_penalty))
            or any((options.suppress_tokens, options.begin_suppress_tokens, options.remove_invalid_values))
            or any((options.forced_bos_token_id, options.forced_eos_token_id))
        )

    def biases(self, history: list[int]) -> dict[int, float]:
        totals: dict[int, float] = {}
        for found in self._biases.after(history):
            shared = {
                token: float(np.float32(totals[token]) + np.float32(found[token])) for token in totals.keys() & found
            }
            totals |= found | shared
        return totals

    def openai_penalties(self, generated: list[int]) -> dict[int, float]:
        presence, frequency = self._options.presence_penalty, self._options.frequency_penalty
        if not presence and not frequency:
            return {}
        return {token: -(presence + frequency * count) for token, count in Counter(generated).items()}

    def banned(self, history: list[int]) -> list[int]:
        tokens = [token for found in self._banned.after(history) for token in found]
        if len(history) - self._prompt_length < self._lengths.least:
            tokens += self._options.eos_token_id
        if 0 < (size := self._options.no_repeat_ngram_size) <= len(history):
            tokens += _repeats(history, size)
        return tokens

    def forced(self, history: list[int]) -> Ids:
        if self._options.forced_eos_token_id and len(history) - self._prompt_length == self._lengths.asked - 1:
            return self._options.forced_eos_token_id
        return self._options.forced_bos_token_id if len(history) == 1 else ()

    def eos_growth(self, generated: int) -> float:
        """How many times its own magnitude to add to the score of each end token."""
        if self._options.exponential_decay_length_penalty is None:
            return 0.0
        start, factor = self._options.exponential_decay_length_penalty
        try:
            return min(float(factor) ** max(generated - start, 0) - 1, _FLOAT32_MAX)
        except OverflowError:
            return _FLOAT32_MAX

    def suppressed(self, generated: int) -> Ids:
        options = self._options
        begin = int(bool(options.forced_bos_token_id) and self._prompt_length <= 1)
        return (
            options.suppress_tokens + options.begin_suppress_tokens if generated == begin else options.suppress_tokens
        )


def _repeats(history: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram that the history holds already."""
    if size == 1:
        return history
    prefix, last = history[1 - size :], history[-1]
    ends = (end for end in range(size - 1, len(history)) if history[end - 1] == last)
    return [history[end] for end in ends if history[end + 1 - size : end] == prefix]
