"""Listed sequences against transformers' processors, and the sharing of long lists."""

import random

import pytest
import torch
from transformers import SequenceBiasLogitsProcessor

from engine_service.intake.config import OptionReader, write_options
from engine_service.options.long_lists import derive
from engine_service.request.continuations import Biases, Continuations
from engine_service.request.repeats import Matches
from engine_service.strategies.drafting import continuation
from tandem.errors import FieldError
from tandem.settings.limits import RequestLimits
from tandem.v1.config_pb2 import GenerationConfig


@pytest.mark.parametrize("seed", range(8))
def test_biases_are_those_of_transformers_to_the_bit(seed):
    rng = random.Random(seed)
    pairs = [(tuple(rng.choices(range(3), k=rng.randint(1, 6))), rng.uniform(-9, 9)) for _ in range(60)]
    biases, oracle = Biases(pairs), SequenceBiasLogitsProcessor(dict(pairs))
    history = rng.choices(range(3), k=6 + seed)
    state = biases.sequences.state_of(history)
    for token in rng.choices(range(4), k=60):
        found, (tokens, values) = torch.zeros(4), biases.at(state)
        found[tokens] = torch.tensor(values)
        assert found.equal(oracle(torch.tensor([history]), torch.zeros(1, 4))[0])
        history.append(token)
        state = biases.sequences.advance(state, token)


@pytest.mark.parametrize("seed", range(8))
def test_long_repetitive_sequences_match_where_a_search_finds_them(seed):
    rng = random.Random(seed)
    sequences = [(*(rng.choices(range(2), k=rng.randint(1, 3)) * 9)[: rng.randint(1, 9)], 2) for _ in range(1 + seed)]
    automaton, history, state = Continuations(sequences), [], 0
    for token in (token for ids in rng.choices(sequences, k=200) for token in ids[: rng.randint(1, 10)]):
        history.append(token)
        state = automaton.advance(state, token)
        expected = [number for number, ids in enumerate(sequences) if tuple(history[1 - len(ids) :]) == ids[:-1]]
        assert sorted(number for found in automaton.matches(state) for number in found) == expected


def test_few_lists_are_kept_that_are_small_only_as_they_were_sent():
    reader = OptionReader(100, RequestLimits())
    first, *others = (GenerationConfig(bad_words_ids={"values": [{"ids": [n] * 2**16}]}) for n in range(10))
    kept = reader.read(first)["bad_words_ids"]
    assert reader.read(first)["bad_words_ids"] is kept
    for config in others:
        reader.read(config)
    assert reader.read(first)["bad_words_ids"] is not kept


def test_requests_share_a_long_list_and_what_is_made_of_it():
    reader = OptionReader(2000, RequestLimits())
    config = GenerationConfig(top_k=3, sequence_bias={"values": [{"ids": [n], "bias": 1} for n in range(2000)]})
    first, second = reader.read(config), reader.read(config)
    assert derive(first["sequence_bias"], Biases) is derive(second["sequence_bias"], Biases)
    write_options(second, written := GenerationConfig())
    assert written == config
    config.sequence_bias.values[-1].ids[0] = 2000
    with pytest.raises(FieldError, match="got token id 2000"):
        reader.read(config)


def test_lookup_continues_the_longest_match_and_repeats_a_loop():
    text = Matches([1, 2, 3, 7, 9, 3, 8, 1, 2]).after(3)
    assert continuation(text, 64, 3) == ([7, 9, 3], 3)
    assert continuation(Matches([5, 6, 5, 6]), 2, 5) == ([5, 6, 5, 6, 5], 2)
    assert continuation(Matches([5, 6]), 2, 5) == ([], 0)
