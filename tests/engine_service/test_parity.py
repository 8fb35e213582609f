"""The tokens of generate(), on tiny models, for requests that all run at once."""

import pytest

from tests.support import tiny as tiny_models
from tests.support.engines import start_engine
from tests.support.family_checks import GROWING, check_all, check_tokens, draw_cases
from tests.support.oracle import Oracle

FAMILIES = [
    *(name for name in tiny_models.CAUSAL if name != "llama-draft"),
    *tiny_models.GENERIC,
    *tiny_models.ENCODER_DECODER,
]


@pytest.mark.parametrize("seed", range(3))
def test_any_combination_of_options(llama, oracle, seed):
    check_all(llama, oracle, draw_cases(oracle, seed, 100))


@pytest.mark.parametrize(
    ("name", "draft"), [("llama-wide", "llama-wide"), ("gpt2", "llama-draft"), ("t5", "t5-draft"), ("bart", "bart")]
)
def test_any_combination_of_options_in_a_small_pool(tiny, name, draft):
    oracle = Oracle(tiny(name))
    with start_engine(tiny(name), assistant_model=str(tiny(draft)), cache_tokens=640, step_tokens=37) as engine:
        check_all(engine, oracle, GROWING + draw_cases(oracle, name, 60))
        assert engine.info().load.preemptions > 0


def test_given_the_same_logits_the_tokens_are_the_same(llama, oracle):
    cases = draw_cases(oracle, "same logits", 24)
    with oracle.on_tandem_logits():
        for (prompt, options), result in zip(cases, llama.all(cases), strict=True):
            assert [output.token_ids for output in result.outputs] == oracle.generate(prompt, **options).tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tiny, name):
    # torch.compile takes long, and has a test of its own.
    check_tokens(tiny(name), name, eager=name in tiny_models.GENERIC)


def test_a_generic_family_is_compiled(tiny):
    oracle = Oracle(tiny("qwen2-moe"))
    with start_engine(tiny("qwen2-moe")) as engine:
        assert engine.info().runtime["step"] == "torch.compile"
        assert not engine.info().deterministic
        check_all(engine, oracle, draw_cases(oracle, 0, 8, ["greedy", "sample", "beam", "lookup"]))
