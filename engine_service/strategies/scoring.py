"""Sends the logprobs of a prompt's own tokens."""

from functools import partial

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.cache.prompt import Prompt
from engine_service.cache.scored import ScoreKey
from engine_service.output.scores import read_logprobs
from engine_service.output.stream import Logprobs
from engine_service.request.forward import Forward, Steps, While
from engine_service.request.request import Request

# The logits of this many tokens are held at a time.
_SCORED_AT_ONCE = 128


def score_prompt(request: Request, top: int) -> Steps[None]:
    """Takes the blocks that other requests have scored or are scoring, and runs the model for the rest."""
    scored, keys, taken = request.host.scored, _keys(request.prompt, top), 0
    for key in keys:
        while scored.find(key) is None and scored.is_claimed(key):
            yield While(partial(scored.is_claimed, key))
        if (found := scored.find(key)) is None:
            break
        request.unsent_prompt_logprobs += found
        taken += 1
    with scored.claim(keys[taken:]):
        yield from _score_from(request, top, taken, keys)


def _score_from(request: Request, top: int, first_block: int, keys: list[ScoreKey]) -> Steps[None]:
    prompt, tokens = request.prompt, request.prompt.tokens
    sequence = request.sequences.open(request.host.lane, prompt)
    sequence.truncate(0)
    # The first token has no logprob. Those from `done` on have yet to get theirs.
    done, block = max(first_block * BLOCK_TOKENS, 1), list[Logprobs]()
    while done < len(tokens):
        rows = min(done - 1 + _SCORED_AT_ONCE, len(tokens) - 1)
        if span := prompt.span_cut_at(rows):
            rows = span.end
        sequence.tokens += tokens[len(sequence.tokens) : rows]
        logits = yield Forward([sequence], keep=rows - done + 1)
        following = tokens[done : rows + 1]
        found = read_logprobs(logits[: len(following)], following, top)
        request.unsent_prompt_logprobs += found
        for logprobs in found:
            block.append(logprobs)
            done += 1
            if done % BLOCK_TOKENS == 0 and keys:
                request.host.scored.keep(keys[done // BLOCK_TOKENS - 1], block)
                block = []
    # Eviction leaves the blocks where the first branch will find them.
    sequence.evict()
    sequence.release()


def _keys(prompt: Prompt, top: int) -> list[ScoreKey]:
    """Of its whole blocks, if it may share them."""
    keys, parent = [], prompt.root_key
    for number in range(len(prompt.tokens) // BLOCK_TOKENS if prompt.is_shared else 0):
        parent = prompt.block_key(parent, prompt.tokens, number * BLOCK_TOKENS)
        keys.append((parent, top))
    return keys
