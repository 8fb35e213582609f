"""Unseeded draws are not those of generate(), so it is their distribution that must agree.

Every request has a fixed `random_key`, so a run is repeatable.
"""

import functools
import itertools
import math
from collections import Counter

import pytest
import torch

from tests.support.engines import start_engine
from tests.support.oracle import Oracle

PROMPT = [40, 41, 42, 270, 43, 44]
DRAWS, OUTPUTS = 8000, 100
# A right sampler fails a comparison for one set of keys in this many.
RARITY = 100_000
# An outcome that is expected this often is missed once in 160,000 runs.
CERTAIN_COUNT = 12
BINS = 24

WARPERS = [
    {"top_p": 0.3},
    {"min_p": 0.2},
    {"top_h": 0.5},
    {"typical_p": 0.4, "temperature": 0.5},
    {"epsilon_cutoff": 0.015, "temperature": 0.8},
    {"eta_cutoff": 0.02, "temperature": 0.7},
    {"top_p": 0.7, "typical_p": 0.7, "temperature": 0.8},
    {"min_p": 0.04, "epsilon_cutoff": 0.02, "temperature": 0.9},
    {"top_h": 0.4, "top_p": 0.9, "temperature": 1.3},
]


@pytest.fixture(scope="module")
def engine(tiny):
    model = tiny("llama-wide")
    with start_engine(model, assistant_model=str(model), threads=1) as started:
        yield started


@pytest.fixture(scope="module")
def scores(tiny):
    """Gives the scores that generate() draws the token after `tokens` from."""
    model = Oracle(tiny("llama-wide")).model

    @functools.cache
    def after(tokens=(), **options):
        ids, asked = torch.tensor([[*PROMPT, *tokens]]), {"output_scores": True, "return_dict_in_generate": True}
        row = model.generate(ids, do_sample=True, max_new_tokens=1, **asked, **options).scores[0][0]
        return {token: score for token, score in enumerate(row.tolist()) if score > -math.inf}

    return after


def softmax(scores):
    total = sum(map(math.exp, scores.values()))
    return {outcome: math.exp(score) / total for outcome, score in scores.items()}


def of_sequences(scores, length, **options):
    """The probability of each sequence of tokens."""
    found = {(): 1.0}
    for _ in range(length):
        found = {
            (*tokens, token): earlier * probability
            for tokens, earlier in found.items()
            for token, probability in softmax(scores(tokens, **options)).items()
        }
    return found


def answers(engine, count, **options):
    """The outputs of `count` requests, with a key for each."""
    options = {"do_sample": True, "eos_token_id": [], "max_new_tokens": 1} | options
    found = []
    for first in range(0, count, 200):
        results = engine.all([(PROMPT, options | {"random_key": key}) for key in range(first, min(first + 200, count))])
        found += [tuple(tuple(output.token_ids) for output in result.outputs) for result in results]
    return found


def draw(engine, count=DRAWS, **options):
    return Counter(itertools.chain(*answers(engine, count // OUTPUTS, num_return_sequences=OUTPUTS, **options)))


def p_value(counts, expected, order):
    """Of Pearson's test. Neighbours in `order` share a bin, as many thin bins would drown a small bias."""
    total, mass, seen, due = counts.total(), 0.0, Counter(), Counter()
    for outcome in order:
        # The last bin takes the whole tail, so that none is nearly empty.
        place = min(int((mass + expected[outcome] / 2) * BINS), BINS - 1)
        seen[place] += counts[outcome]
        due[place] += total * expected[outcome]
        mass += expected[outcome]
    statistic = sum((seen[place] - due[place]) ** 2 / due[place] for place in due)
    assert len(due) > 1, "there is no distribution to compare"
    return torch.special.gammaincc(*torch.tensor([len(due) - 1, statistic], dtype=torch.float64) / 2).item()


def assert_follows(counts, expected):
    assert not counts.keys() - expected.keys(), "drawn, though impossible"
    certain = {outcome for outcome, share in expected.items() if share * counts.total() >= CERTAIN_COUNT}
    assert not certain - counts.keys(), "never drawn, though certain"
    # A wrong temperature shows along the ranks, and wrong random numbers along the ids.
    for order in (sorted(expected, key=expected.get), sorted(expected)):
        assert p_value(counts, expected, order) > 1 / RARITY, "drawn with other frequencies"


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.7])
def test_temperature_over_the_whole_vocabulary(engine, scores, temperature):
    options = {"temperature": temperature, "top_k": 0}
    assert_follows(draw(engine, **options), of_sequences(scores, 1, **options))


# A top_k that is small beside the vocabulary narrows the rows that the other warpers see.
@pytest.mark.parametrize(
    "options",
    [{"top_k": 2}, {}, {"top_k": 100, "temperature": 1.3}, *(each | {"top_k": k} for each in WARPERS for k in (0, 40))],
    ids=str,
)
def test_each_warper_keeps_its_tokens_and_their_proportions(engine, scores, options):
    expected = of_sequences(scores, 1, **options)
    assert min(expected.values()) * DRAWS >= CERTAIN_COUNT, "too rare a token to tell whether it was kept"
    for name in options.keys() - {"top_k"}:
        others = {other: value for other, value in options.items() if other != name}
        assert of_sequences(scores, 1, **others) != expected, f"{name} changes nothing here"
    assert_follows(draw(engine, **options), expected)


def test_requests_with_different_warpers_in_one_step(engine, scores):
    kinds = [{"top_k": 5}, {"top_k": 0, "top_p": 0.2}, {"top_k": 40, "min_p": 0.3, "temperature": 0.8}]
    shared = {"do_sample": True, "max_new_tokens": 1, "num_return_sequences": 20}
    results = engine.all([(PROMPT, kinds[key % 3] | shared | {"random_key": key}) for key in range(240)])
    for first, options in enumerate(kinds):
        counts = Counter(tuple(output.token_ids) for result in results[first::3] for output in result.outputs)
        assert_follows(counts, of_sequences(scores, 1, **options))


@pytest.mark.parametrize(
    "options", [{"top_k": 3}, {"top_k": 0, "min_p": 0.5, "temperature": 0.6, "repetition_penalty": 1.3}], ids=str
)
def test_later_positions_are_drawn_independently(engine, scores, options):
    assert_follows(draw(engine, 4000, max_new_tokens=3, **options), of_sequences(scores, 3, **options))


@pytest.mark.parametrize("draft", [{}, {"use_assistant": True, "assistant_confidence_threshold": 0.0}], ids=str)
def test_requests_with_one_output(engine, scores, draft):
    counts = Counter(output for (output,) in answers(engine, 1000, max_new_tokens=3, top_k=2, **draft))
    assert_follows(counts, of_sequences(scores, 3, top_k=2))


def test_a_requests_outputs_are_independent(engine, scores):
    outputs, alone = answers(engine, 80, num_return_sequences=OUTPUTS, top_k=4), of_sequences(scores, 1, top_k=4)
    pairs = Counter(pair for each in outputs for pair in zip(each[::2], each[1::2], strict=True))
    assert_follows(pairs, {(a, b): alone[a] * alone[b] for a in alone for b in alone})


def of_beams(scores, beams, steps, **options):
    """The probability of each outcome of a search with two beams. `beams` maps their tokens to their scores.

    A step draws four continuations without replacement, and keeps the best two.
    """
    if not steps:
        return {tuple(beams): 1.0}
    totals = {
        (*tokens, token): earlier + score
        for tokens, earlier in beams.items()
        for token, score in scores(tokens, num_beams=2, **options).items()
    }
    shares, kept, found = softmax(totals), Counter(), Counter()
    for drawn in itertools.permutations(totals, 4):
        chance = math.prod(shares[each] / (1 - sum(map(shares.get, drawn[:at]))) for at, each in enumerate(drawn))
        kept[tuple(sorted(drawn, key=totals.get, reverse=True)[:2])] += chance
    for pair, chance in kept.items():
        for outcome, share in of_beams(scores, {each: totals[each] for each in pair}, steps - 1, **options).items():
            found[outcome] += chance * share
    return found


@pytest.mark.parametrize(("steps", "options"), [(1, {"top_k": 9, "temperature": 0.7}), (2, {"top_k": 5})], ids=str)
def test_beam_sampling(engine, scores, steps, options):
    drawn = answers(engine, 1200, num_beams=2, num_return_sequences=2, max_new_tokens=steps, **options)
    assert_follows(Counter(drawn), of_beams(scores, {(): 0.0}, steps, **options))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ({"top_k": 0, "temperature": 1.0}, {"temperature": 1.07}, "other frequencies"),
        ({"top_k": 40, "temperature": 0.5}, {"temperature": 0.55}, "other frequencies"),
        ({"top_k": 40}, {"top_k": 41}, "impossible"),
        ({"top_k": 40}, {"top_k": 39}, "never drawn"),
        ({"top_k": 40, "top_p": 0.8}, {"top_p": 0.82}, "impossible"),
    ],
    ids=str,
)
def test_a_slightly_wrong_sampler_is_caught(engine, scores, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_follows(draw(engine, **right | wrong), of_sequences(scores, 1, **right))
