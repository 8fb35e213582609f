"""The tokens of generate() on transformers' own load of the same file."""

import random

import gguf
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tandem.errors import StartupError
from tests.support.drawing import draw_prompt
from tests.support.engines import start_engine
from tests.support.family_checks import check_all, draw_cases
from tests.support.tiny_gguf import HEAD, MIXED, NEURONS, GgufOracle, contents, with_experts

QKV = ("attn_q", "attn_k", "attn_v")
BASE = {"rope_theta": 5e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 8.0, **BASE}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64, **BASE}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0, **BASE}
SLIDES, FULL = "sliding_attention", "full_attention"


def llama3():
    made = contents(tied=False, biased=(*QKV, "attn_output"))
    config = transformers.LlamaConfig(head_dim=HEAD, max_position_embeddings=256, rope_parameters=dict(LLAMA3))
    plain = 5e4 ** -(torch.arange(0, HEAD, 2) / HEAD)
    made.tensors["rope_freqs.weight"] = "F32", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    return made


def scaling(kind, factor, **others):
    return {f"rope.scaling.{key}": value for key, value in {"type": kind, "factor": factor, **others}.items()}


# name: (what makes its contents, what they state that transformers' reader drops)
FAMILIES = {
    "llama3": (llama3, {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mistral": (
        lambda: contents(heads=8).set({"attention.sliding_window": 21}),
        {"model_type": "mistral", "sliding_window": 21},
    ),
    "qwen2": (
        lambda: contents("qwen2", biased=QKV).set(scaling("yarn", 4.0, original_context_length=64, yarn_beta_fast=8.0)),
        {"rope_parameters": YARN},
    ),
    "qwen3": (lambda: contents("qwen3", heads=8, tied=False), {"head_dim": HEAD}),
    "qwen3moe": (
        # Qwen3-Coder's files state the size of a shared expert, though they have none.
        lambda: with_experts(contents("qwen3moe")).set(
            {"expert_feed_forward_length": NEURONS, "expert_shared_feed_forward_length": 0}
        ),
        {"head_dim": HEAD, "moe_intermediate_size": NEURONS},
    ),
    "gemma2": (
        lambda: contents("gemma2").set(
            {"attention.sliding_window": 11, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 7.0}
        ),
        {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 7.0, "query_pre_attn_scalar": HEAD},
    ),
    "gemma3": (
        lambda: contents("gemma3", layers=6).set({"attention.sliding_window": 11, **scaling("linear", 8.0)}),
        {
            "query_pre_attn_scalar": HEAD,
            "rope_parameters": {FULL: LINEAR, SLIDES: {"rope_type": "default", "rope_theta": 1e4}},
        },
    ),
    "gpt2": (lambda: contents("gpt2"), {"n_positions": 256, "n_inner": NEURONS}),
    "t5": (lambda: contents("t5", gated=False), {"is_gated_act": False}),
    "flan-t5": (lambda: contents("t5", tied=False), {"feed_forward_proj": "gated-gelu"}),
}


def cases_for(oracle):
    prompts = [draw_prompt(random.Random(length), oracle.vocab_size, length) for length in (1, 70)]
    modes = [{}, {"do_sample": True, "seed": 5}, {"num_beams": 3}]
    return [(prompt, {"max_new_tokens": 6, **mode}) for prompt in prompts for mode in modes]


def assert_same_logprobs(engine, oracle, prompt):
    result = engine.generate(prompt, max_new_tokens=6, logprobs=0)
    if oracle.has_encoder:
        decoded = [oracle.model.config.decoder_start_token_id, *result.token_ids[:-1]]
        logits = oracle.logits(prompt, decoder_input_ids=torch.tensor([decoded]))
    else:
        logits = oracle.logits(prompt + result.token_ids[:-1])[len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(logits)), result.token_ids].tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tmp_path, name):
    make, stated = FAMILIES[name]
    file = make().write(tmp_path / "model.gguf")
    oracle = GgufOracle(file, **stated)
    cases = cases_for(oracle)
    with start_engine(file, precision="exact", step_tokens=40) as engine:
        check_all(engine, oracle, cases)
        assert_same_logprobs(engine, oracle, cases[-1][0])


@pytest.mark.slow
def test_mixtral(tmp_path):
    """transformers reads no such file. So it reads a Llama with the same attention, and is given the experts."""
    types = MIXED | {"gate": ["Q5_K", "F16"]}
    oracle = GgufOracle(contents(types=types).write(tmp_path / "llama" / "model.gguf"))
    made = with_experts(contents(types=types))
    weights = {name: each for name, each in oracle.model.state_dict().items() if ".mlp." not in name}
    for layer in range(2):
        stored = (
            made.tensors[f"blk.{layer}.ffn_{part}.weight"] for part in ("gate_inp", "gate_exps", "up_exps", "down_exps")
        )
        router, gate, up, down = (
            torch.tensor(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])) for kind, rows in stored
        )
        mixture = {"gate.weight": router, "experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
        weights |= {f"model.layers.{layer}.mlp.{name}": each for name, each in mixture.items()}
    values = oracle.model.config.to_dict() | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2}
    oracle.model = transformers.MixtralForCausalLM(transformers.AutoConfig.for_model(**values)).eval()
    oracle.model.load_state_dict(weights)
    cases = cases_for(oracle)
    with start_engine(made.write(tmp_path / "model.gguf"), precision="exact", tensor_parallel=2) as engine:
        check_all(engine, oracle, cases)
        assert_same_logprobs(engine, oracle, cases[-1][0])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """It has every listed type, and one that is widened."""
    types = MIXED | {"k": ["Q4_K", "F16", "BF16", "IQ2_XXS"], "up": ["Q4_1", "Q4_0", "Q8_0"]}
    return contents(layers=4, types=types).write(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="module")
def oracle(file):
    return GgufOracle(file)


def test_every_mode_with_a_split_file_as_the_draft(file, oracle, tmp_path):
    draft = contents(layers=1).write(tmp_path / "draft.gguf", split_max_tensors=4)
    with start_engine(file, precision="exact", assistant_model=str(draft), step_tokens=37) as engine:
        check_all(engine, oracle, draw_cases(oracle, 0, 32))


def test_a_file_drafts_for_safetensors(file, tiny):
    with start_engine(tiny("llama"), assistant_model=str(file)) as engine:
        plain, drafted = (engine.generate([40, 41], max_new_tokens=12, use_assistant=use) for use in (False, True))
    assert drafted.token_ids == plain.token_ids
    assert drafted.usage.drafted_tokens > 0


def test_a_context_that_no_memory_could_hold(tmp_path):
    file = contents(layers=1).set({"context_length": 2**32 - 1}).write(tmp_path / "model.gguf")
    with pytest.raises(StartupError, match="its context is 4294967295 tokens; at most 16777216"), start_engine(file):
        pass


def test_two_ranks_that_divide_blocks_between_them(file, oracle):
    cases = cases_for(oracle)
    with start_engine(file, precision="exact", tensor_parallel=2) as engine:
        check_all(engine, oracle, cases)
        assert_same_logprobs(engine, oracle, cases[-1][0])


def test_the_default_is_close_to_exact_and_has_the_same_bits_in_any_batch(file, oracle):
    check_int8(file, oracle)


def check_int8(file, oracle):
    cases = [(prompt, options | {"logprobs": 1, "use_cache": False}) for prompt, options in cases_for(oracle)]
    with start_engine(file, step_tokens=29) as engine:
        assert (engine.info().runtime["precision"], engine.info().deterministic) == ("int8", True)
        alone = [engine.generate(prompt, **options).outputs for prompt, options in cases]
        assert [result.outputs for result in engine.all(cases * 3)] == alone * 3
        prompt = cases[-1][0]
        scored = engine.generate(prompt, max_new_tokens=1, prompt_logprobs=0).prompt_logprobs
    ours = torch.tensor([entry.logprob for entry in scored[-len(prompt) + 1 :]])
    exact = oracle.logits(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert 0 < (ours - exact).abs().mean() < 0.2
