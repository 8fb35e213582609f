"""What follows a sequence's repetitions by the token, against a search of the whole sequence at each step."""

import random

import pytest
import torch
from transformers import EncoderNoRepeatNGramLogitsProcessor, NoRepeatNGramLogitsProcessor

from engine_service.options.options import Options
from engine_service.request.repeats import Dry, Ngrams
from tests.support.samplers import dry_biases

PIECES = [b"a", b"b", b"c", b"x:", b"<", b">"]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("prompt_length", [0, 1, 30])
def test_the_banned_tokens_are_those_of_transformers(size, prompt_length):
    rng = random.Random(size)
    history, source = rng.choices(range(3), k=prompt_length), rng.choices(range(3), k=200)
    followers = [Ngrams(size, history, history, learns=True), Ngrams(size, source, history, learns=False)]
    oracles = [NoRepeatNGramLogitsProcessor(size), EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor([source]))]
    for token in rng.choices(range(3), k=80):
        history.append(token)
        for follower, oracle in zip(followers, oracles, strict=True):
            follower.fork().add([*history[:-1], 3])
            follower.add(history)
            (expected,) = oracle(torch.tensor([history]), torch.zeros(1, 4))[0].isinf().nonzero(as_tuple=True)
            assert set(follower.banned(history)) == set(expected.tolist())


@pytest.mark.parametrize("seed", range(12))
def test_dry_penalizes_what_a_search_finds(seed):
    rng = random.Random(seed)
    options = Options(
        dry_multiplier=0.8,
        dry_allowed_length=seed % 3,
        dry_penalty_last_n=rng.choice([-1, 9, 25]),
        dry_sequence_breakers=(":", "<>"),
    )
    tokens = rng.choices(range(6), weights=[20, 12, 2, 1, 2, 2], k=90)
    history = tokens[: rng.choice([0, 1, 40])]
    dry = Dry(options, PIECES, history)
    for token in tokens[len(history) :]:
        assert dict(zip(*dry.biases(), strict=True)) == pytest.approx(dry_biases(history, PIECES, options))
        dry.fork().add([*history, 2])
        history.append(token)
        dry.add(history)


def test_dry_finds_the_last_breaker_of_any_prompt():
    options = Options(dry_multiplier=0.8, dry_allowed_length=1, dry_sequence_breakers=(":", "<>"))
    tokens = [0, 1, 3, 0, 1, 4, 5, 0, 1, 0] * 2
    for end in range(len(tokens)):
        found = dict(zip(*Dry(options, PIECES, tokens[:end]).biases(), strict=True))
        assert found == pytest.approx(dry_biases(tokens[:end], PIECES, options))


def test_the_penalty_of_an_endless_loop_stays_finite():
    _, (penalty,) = Dry(Options(dry_multiplier=1e30, dry_base=50.0), PIECES, [0] * 5000).biases()
    assert torch.tensor(penalty).float().isfinite()
