"""Works out, on the host, what a request's processors do to one row. `processing` applies that to the batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from engine_service.cache.prompt import Prompt
from engine_service.device.tally import Penalties, Tally
from engine_service.options.options import Ids, Options
from engine_service.options.resolve import Lengths
from engine_service.request.branch import Branch
from engine_service.request.past import Past
from engine_service.request.repeats import Dry, Ngrams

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
    """Making them reads the whole prompt, which is best done away from the engine's loop."""

    def __init__(self, options: Options, lengths: Lengths, prompt: Prompt, pieces: Sequence[bytes]) -> None:
        self._options, self._lengths = options, lengths
        ids = prompt.tokens if prompt.has_ids else []
        self._prompt_length = len(ids)
        # For a model with no encoder, transformers takes the prompt as the encoder's input.
        source = prompt.source or prompt
        self.source_ids = source.tokens if source.has_ids else []
        self._biases = _Continuations(options.sequence_bias)
        banned = [each for each in options.bad_words_ids if len(each) > 1 or each[0] not in options.eos_token_id]
        self._banned = _Continuations((each, 0.0) for each in banned)
        self.forces_first = bool(options.forced_bos_token_id) and self._prompt_length == 1

        self.penalties = Penalties(options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        self.source_penalties = Penalties(1 / options.encoder_repetition_penalty)
        self.source_tally = Tally(self.source_ids) if options.encoder_repetition_penalty != 1 else None
        self._start = self._first_past(ids, pieces)
        # Whether it has rules beside the penalties and the n-grams, which are the commonest.
        self.has_others = bool(
            (lengths.least and options.eos_token_id)
            or any((options.sequence_bias, banned, self.source_tally, self._start.dry))
            or any((options.suppress_tokens, options.begin_suppress_tokens, options.remove_invalid_values))
            or any((options.forced_bos_token_id, options.forced_eos_token_id, options.exponential_decay_length_penalty))
        )
        self.are_active = bool(self.has_others or self._start.tally or self._start.ngrams)

    def past_of(self, branch: Branch) -> Past:
        past = branch.past
        if past is None or past.owner is not self._start.owner or past.generated > len(branch.tokens):
            past = branch.past = self._start.fork()
        for token in branch.tokens[past.generated :]:
            past.add(token)
        return past

    def biases(self, history: list[int]) -> dict[int, float]:
        totals: dict[int, float] = {}
        for found in self._biases.after(history):
            shared = {
                token: float(np.float32(totals[token]) + np.float32(found[token])) for token in totals.keys() & found
            }
            totals |= found | shared
        return totals

    def banned(self, history: list[int]) -> list[int]:
        tokens = [token for found in self._banned.after(history) for token in found]
        if len(history) - self._prompt_length < self._lengths.least:
            tokens += self._options.eos_token_id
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

    def _first_past(self, ids: list[int], pieces: Sequence[bytes]) -> Past:
        options, tally, ngrams = self._options, None, []
        if self.penalties != Penalties():
            tally = Tally(ids if options.repetition_penalty != 1 else ())
        if size := options.no_repeat_ngram_size:
            ngrams.append(Ngrams(size, ids, ids, learns=True))
        if size := options.encoder_no_repeat_ngram_size:
            ngrams.append(Ngrams(size, self.source_ids, ids, learns=False))
        dry = Dry(options, pieces, ids) if options.dry_multiplier and options.dry_penalty_last_n else None
        return Past(object(), ids, 0, tally, ngrams, dry)
