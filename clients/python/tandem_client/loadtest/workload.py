"""The endless series of prompts and modes that a plan describes."""

import itertools
import random
from collections.abc import Iterator

from tandem_client.loadtest.plan import Plan

# Each is one token in common tokenizers, so that every server can be sent the same text.
_WORDS = (
    "the of and to in is that it was for on are as with his they at be this from have or by one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many some so "
    "these would other into has more her two like him see time could no make than first been its who now people my"
)


def workload(plan: Plan, seed: int) -> Iterator[tuple[str, str]]:
    prompts = itertools.cycle(plan.prompts) if plan.prompts else _synthetic(plan.prompt_tokens or (128, 128), seed)
    return zip(prompts, _modes(plan), strict=True)


def _synthetic(lengths: tuple[int, int], seed: int) -> Iterator[str]:
    generator, words = random.Random(f"prompts {seed}"), _WORDS.split()
    while True:
        yield " ".join(generator.choices(words, k=generator.randint(*lengths)))


def _modes(plan: Plan) -> Iterator[str]:
    """The mode that is furthest behind its share goes next, so that even a short run has the mix asked for."""
    sent = dict.fromkeys(plan.mix, 0)
    while True:
        mode = min(sent, key=lambda name: (sent[name] + 0.5) / plan.mix[name])
        sent[mode] += 1
        yield mode
