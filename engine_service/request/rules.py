"""Works out, on the host, what a request's processors do to one row. `processing` applies that to the batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Prompt
from engine_service.device.tally import Penalties, Tally
from engine_service.options.long_lists import derive
from engine_service.options.options import Options
from engine_service.options.resolve import Lengths
from engine_service.request.branch import Branch
from engine_service.request.continuations import Biases, Continuations
from engine_service.request.past import Past
from engine_service.request.repeats import Dry, Matches, Ngrams

_FLOAT32_MAX = float(np.finfo(np.float32).max)

# Whatever is long is an array, made once.
Tokens = Sequence[int] | NDArray[Any]


class Rules:
    """Making them reads the whole prompt, which is best done away from the engine's loop."""

    def __init__(self, options: Options, lengths: Lengths, prompt: Prompt, pieces: Sequence[bytes]) -> None:
        self._options, self._lengths = options, lengths
        ids = prompt.tokens if prompt.has_ids else []
        self._prompt_length = len(ids)
        # For a model with no encoder, transformers takes the prompt as the encoder's input.
        source = prompt.source or prompt
        self.source_ids = source.tokens if source.has_ids else []
        self._biases = derive(options.sequence_bias, Biases) if options.sequence_bias else None
        self._bad_words = derive(options.bad_words_ids, Continuations) if options.bad_words_ids else None
        self._always_banned: Tokens = ()
        if self._bad_words is not None:
            singles = self._bad_words.last_tokens[self._bad_words.singles]
            self._always_banned = singles[~np.isin(singles, options.eos_token_id)]
        self._suppressed, self._suppressed_first, self._forced_first, self._forced_last = (
            derive(ids, np.array) if ids else ids
            for ids in (
                options.suppress_tokens,
                options.begin_suppress_tokens,
                options.forced_bos_token_id,
                options.forced_eos_token_id,
            )
        )
        # What lookup searches.
        self.matches = None
        if options.prompt_lookup_num_tokens:
            self.matches = Matches((self.source_ids if prompt.source else []) + ids)
        self.forces_first = bool(options.forced_bos_token_id) and self._prompt_length == 1

        self.penalties = Penalties(options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        self.source_penalties = Penalties(1 / options.encoder_repetition_penalty)
        self.source_tally = Tally(self.source_ids) if options.encoder_repetition_penalty != 1 else None
        self._start = self._first_past(ids, pieces)
        # Whether it has rules beside the penalties and the n-grams, which are the commonest.
        self.has_others = bool(
            (lengths.least and options.eos_token_id)
            or any((options.sequence_bias, options.bad_words_ids, self.source_tally, self._start.dry))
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

    def biases(self, past: Past) -> tuple[Tokens, Any]:
        """Tokens, and what is added to each."""
        return ((), ()) if self._biases is None else self._biases.at(past.states[self._biases.sequences])

    def banned(self, past: Past) -> Iterator[Tokens]:
        if (bad_words := self._bad_words) is not None:
            yield self._always_banned
            if found := list(bad_words.matches(past.states[bad_words])):
                yield bad_words.last_tokens[np.concatenate(found)]
        if past.generated < self._lengths.least:
            yield self._options.eos_token_id

    def forced(self, past: Past) -> Tokens:
        if self._options.forced_eos_token_id and past.generated == self._lengths.asked - 1:
            return self._forced_last
        return self._forced_first if len(past.history) == 1 else ()

    def eos_growth(self, generated: int) -> float:
        """How many times its own magnitude to add to the score of each end token."""
        if self._options.exponential_decay_length_penalty is None:
            return 0.0
        start, factor = self._options.exponential_decay_length_penalty
        try:
            return min(float(factor) ** max(generated - start, 0) - 1, _FLOAT32_MAX)
        except OverflowError:
            return _FLOAT32_MAX

    def suppressed(self, generated: int) -> Iterator[Tokens]:
        yield self._suppressed
        if generated == int(bool(self._options.forced_bos_token_id) and self._prompt_length <= 1):
            yield self._suppressed_first

    def _first_past(self, ids: list[int], pieces: Sequence[bytes]) -> Past:
        options, tally, ngrams = self._options, None, []
        if self.penalties != Penalties():
            tally = Tally(ids if options.repetition_penalty != 1 else ())
        if size := options.no_repeat_ngram_size:
            ngrams.append(Ngrams(size, ids, ids, learns=True))
        if size := options.encoder_no_repeat_ngram_size:
            ngrams.append(Ngrams(size, self.source_ids, ids, learns=False))
        dry = Dry(options, pieces, ids) if options.dry_multiplier and options.dry_penalty_last_n else None
        listed = filter(None, (self._bad_words, self._biases.sequences if self._biases else None))
        return Past(object(), ids, 0, tally, ngrams, dry, {each: each.state_of(ids) for each in listed})
