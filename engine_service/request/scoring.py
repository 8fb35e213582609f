"""Finds the logprobs of a prompt's own tokens."""

from collections.abc import Callable
from functools import partial

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.cache.prompt import Prompt
from engine_service.cache.scored import ScoredBlocks, ScoreKey
from engine_service.cache.sequence import Sequence
from engine_service.output.scores import read_logprobs
from engine_service.output.stream import Logprobs
from engine_service.request.forward import Forward, Steps, While

# The logits of this many tokens are held at a time.
_SCORED_AT_ONCE = 128


class Scoring:
    """`top` is how many alternatives each token comes with. `send` gets the logprobs in order, some at a time."""

    def __init__(self, scored: ScoredBlocks, prompt: Prompt, top: int, send: Callable[[list[Logprobs]], None]) -> None:
        self._scored, self._prompt, self._top, self._send = scored, prompt, top, send
        # Of the prompt's whole blocks, if it may share them.
        self._keys: list[ScoreKey] = []
        parent = prompt.root_key
        for number in range(len(prompt.tokens) // BLOCK_TOKENS if prompt.is_shared else 0):
            parent = prompt.block_key(parent, prompt.tokens, number * BLOCK_TOKENS)
            self._keys.append((parent, top))

    def run(self, open_sequence: Callable[[], Sequence]) -> Steps[int]:
        """Takes the blocks that other requests have scored or are scoring, and runs the model for the rest.

        Returns how many tokens it took.
        """
        scored, taken = self._scored, 0
        for key in self._keys:
            while scored.find(key) is None and scored.is_claimed(key):
                yield While(partial(scored.is_claimed, key))
            if (found := scored.find(key)) is None:
                break
            self._send(found)
            taken += 1
        with scored.claim(self._keys[taken:]):
            yield from self._score_from(taken, open_sequence())
        return taken * BLOCK_TOKENS

    def _score_from(self, first_block: int, sequence: Sequence) -> Steps[None]:
        tokens = self._prompt.tokens
        sequence.truncate(0)
        # The first token has no logprob. Those from `done` on have yet to get theirs.
        done, block = max(first_block * BLOCK_TOKENS, 1), list[Logprobs]()
        while done < len(tokens):
            rows = min(done - 1 + _SCORED_AT_ONCE, len(tokens) - 1)
            if span := self._prompt.span_cut_at(rows):
                rows = span.end
            sequence.tokens += tokens[len(sequence.tokens) : rows]
            logits = yield Forward([sequence], keep=rows - done + 1)
            following = tokens[done : rows + 1]
            found = read_logprobs(logits[: len(following)], following, self._top)
            self._send(found)
            for logprobs in found:
                block.append(logprobs)
                done += 1
                if done % BLOCK_TOKENS == 0 and self._keys:
                    self._scored.keep(self._keys[done // BLOCK_TOKENS - 1], block)
                    block = []
        # Eviction leaves the blocks where the first branch will find them.
        sequence.evict()
        sequence.release()
