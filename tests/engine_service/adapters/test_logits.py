"""What peft saves, on every family, against peft's own logits. Two adapters and the bare model share each step."""

import re

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.kernels.reference.kernels import ReferenceKernels
from engine_service.resources import load_resources
from engine_service.scheduling.job import Job
from engine_service.scheduling.plan import Chunk
from tests.support.adapters import AdaptedOracle, apply_adapter, flags, save_adapter, save_all
from tests.support.engines import engine_settings
from tests.support.oracle import Oracle, assert_equal_to_rounding
from tests.support.schemes import gptq, save_quantized
from tests.support.tiny_gguf import GgufOracle, contents

TOKENS = [5, 17, 200, 31, 9, 44, 120, 8, 77, 301, 12]
SOURCE = [9, 100, 23, 61, 7]
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}


@torch.inference_mode()
def step_logits(resources, names, token_types=None):
    """Of TOKENS with each of these adapters, in one step. The first few rows of each want none."""
    main, job = resources.main, Job(SequenceSet())
    prompts = [Prompt(TOKENS, token_types=token_types, adapter=resources.adapters.at_hand(name)) for name in names]
    for prompt in prompts if main.model.encoder else ():
        prompt.source = Prompt(SOURCE, adapter=prompt.adapter)
    sequences = [job.sequences.open(main.lane, prompt) for prompt in prompts]
    job.want(sequences, keep=len(TOKENS))
    job.reserve(spare=0)
    if main.model.encoder:
        main.runners[main.lane.encoder].launch([Chunk(each.source, 0, len(SOURCE), 0) for each in sequences])
        job.reserve(spare=0)
    logits = main.runners[main.lane].launch([Chunk(each, 0, len(TOKENS), len(TOKENS) - 3) for each in sequences])
    job.sequences.release()
    return logits.clone().chunk(len(names))


def check(base, adapters, oracle_of=None, token_types=None, **settings):
    resources = load_resources(str(base), engine_settings(cache_tokens=1024, adapter=flags(adapters), **settings))
    first, *others = adapters
    names = [first, "", *others]
    together = dict(zip(names, step_logits(resources, names, token_types), strict=True))
    for name, logits in together.items():
        assert torch.equal(logits, step_logits(resources, [name], token_types)[0]), name
        if name:
            oracle = oracle_of() if oracle_of else Oracle(base)
            apply_adapter(oracle.model, adapters[name])
            inputs = {"token_type_ids": torch.tensor([token_types])} if token_types else {}
            if oracle.has_encoder:
                expected = oracle.logits(SOURCE, decoder_input_ids=torch.tensor([TOKENS]))
            else:
                expected = oracle.logits(TOKENS, **inputs)
            assert_equal_to_rounding(logits, expected[3:])
            assert not torch.allclose(logits, together[""], atol=1e-3), name


_KINDS = {
    "rslora": {"use_rslora": True, "r": 19},
    "patterns": {
        "rank_pattern": {"k_proj": 2, r"^model.layers.1.mlp.up_proj": 33},
        "alpha_pattern": {r"0\..*o_proj": 1},
    },
    "layers": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "chosen": {"target_modules": r".*\.self_attn\..*_proj", "exclude_modules": ["k_proj"]},
    "dora": {"use_dora": True},
    "tables": _TABLES,
    "dora-tables": _TABLES | {"use_dora": True},
    "saved": {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm", "model.norm", "o_proj"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16, "saving": {"safe_serialization": False, "save_embedding_layers": True}},
}
_BIASES = {
    "all": {"bias": "all", "use_dora": True, "target_modules": ["q_proj", "down_proj"]},
    "lora-only": {"bias": "lora_only"},
    "lora-bias": {"lora_bias": True},
    "saved": {"modules_to_save": ["up_proj", "lm_head"], "target_modules": ["q_proj"]},
}


@pytest.mark.parametrize(("model", "kinds"), [("llama", _KINDS), ("llama-biased", _BIASES)])
def test_what_peft_saves(tiny, tmp_path, model, kinds):
    check(tiny(model), save_all(tiny(model), tmp_path, kinds))


_NOT_TAKEN = r"kv_b_proj"
_LAST_NORM = r"(model\.)?(decoder\.)?(norm|norm_f|embedding_norm|final_layer_norm|layer_norm)|transformer\.ln_f"
_USUAL = {"gpt2", "gemma2", "flan-t5", "qwen3-next"}
_FAMILIES = [
    *("mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2", "t5", "flan-t5", "bart", "marian", "mt5", "mbart"),
    *("mbart-untied", "m2m-100", "pegasus", "gemma4", "gemma4-mixture", "deepseek-v3", "deepseek-v3-light"),
    *("qwen3-moe", "mixtral", "gpt-oss", "qwen3-next", "qwen3.5-text", "qwen3.5-moe-text", "lfm2", "granite-hybrid"),
    *("granite-hybrid-dense", "nemotron-h", "nemotron-h-latent"),
]


def modules_of(model, *kinds):
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each in _USUAL else pytest.mark.slow) for each in _FAMILIES]
)
def test_every_family(tiny, tmp_path, name):
    model = Oracle(tiny(name)).model
    tables = [each for each in modules_of(model, nn.Embedding) if re.search("embed_tokens|wte|embeddings$", each)]
    linear = [each for each in modules_of(model, nn.Linear, Conv1D) if not re.search(_NOT_TAKEN, each)]
    if name.startswith(("granite", "nemotron")):
        # peft refuses this part of a Mamba layer.
        linear = [each for each in linear if not each.endswith("out_proj")]
    if name == "qwen3-next":
        # peft takes these names for those of the experts.
        linear = [each for each in linear if not each.endswith(("gate_proj", "up_proj", "down_proj"))]
    last_norms = [each for each, _ in model.named_modules() if re.fullmatch(_LAST_NORM, each)]
    kinds = {
        "plain": {"target_modules": linear + tables},
        "dora": {"target_modules": linear + tables, "use_dora": True},
        "saved": {"target_modules": linear[:1], "modules_to_save": ["lm_head", linear[-2], *tables, *last_norms]},
    }
    if name in ("gpt2", "bart"):
        kinds["biases"] = {"bias": "all"}
    token_types = [3] * 4 + [8] * 7 if name == "gpt2" else None
    check(tiny(name), save_all(tiny(name), tmp_path, kinds), token_types=token_types)


@pytest.mark.parametrize(("family", "recipe"), [("llama", gptq(desc_act=True, sym=False)), ("gpt2", gptq(8, 16))])
def test_quantized_checkpoints(tmp_path, family, recipe):
    stored, widened = save_quantized(family, recipe, tmp_path)
    adapters = save_all(widened, tmp_path, {"plain": {}, "dora": {"use_dora": True}})
    check(stored, adapters, lambda: Oracle(widened), precision="exact")


def test_a_gguf_file_whose_stacked_projections_differ_in_form(tmp_path):
    file = tmp_path / "model.gguf"
    contents().write(file)
    kinds = {"plain": {}, "dora": {"use_dora": True, "target_modules": [*_PROJECTIONS, "embed_tokens", "lm_head"]}}
    adapters = {name: save_adapter(GgufOracle(file).model, tmp_path / name, **kinds[name]) for name in kinds}
    check(file, adapters, lambda: GgufOracle(file), precision="exact")


@pytest.mark.parametrize("backend", ["int8", "reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_other_kernels(tiny, tmp_path, monkeypatch, backend):
    kinds = {"dora": {"use_dora": True, **_TABLES}, "saved": {"modules_to_save": ["lm_head", "norm"], "bias": "all"}}
    base, precision = tiny("llama-biased"), "int8" if backend == "int8" else "exact"
    adapters = save_all(base, tmp_path, kinds)
    settings = engine_settings(
        precision=precision, cache_tokens=256, step_tokens=40, eager=True, adapter=flags(adapters)
    )
    if backend != "int8":
        kernels = ReferenceKernels()
        if backend == "triton":
            kernels = pytest.importorskip("engine_service.kernels.cuda.kernels").CudaKernels(
                torch.float32, device="cpu"
            )
        monkeypatch.setattr("engine_service.resources.choose_kernels", lambda *_, **__: (kernels, settings.precision))
    resources, names = load_resources(str(base), settings), ["dora", "", "saved"]
    for name, logits in zip(names, step_logits(resources, names), strict=True):
        expected = (AdaptedOracle(base, adapters[name]) if name else Oracle(base)).logits(TOKENS)[3:]
        if backend == "int8":
            assert (logits - expected).norm() < 0.1 * expected.norm()
            assert torch.equal(logits, step_logits(resources, [name])[0])
        else:
            assert_equal_to_rounding(logits, expected)
