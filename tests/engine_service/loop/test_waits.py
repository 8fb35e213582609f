"""Counts the calls that would make the host wait for a GPU."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from engine_service.device.transfer import Download
from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.resources import load_resources
from engine_service.runtime.runner import Runner
from tandem.v1 import engine_pb2
from tandem_client.config import build_config
from tests.support import late
from tests.support.engines import engine_settings, token_inputs

_READS = {"tolist", "item", "numpy", "cpu", "nonzero", "masked_select", "unique", "__bool__", "__int__", "__float__"}
_WRITES = {"tensor", "new_tensor", "as_tensor", "to"}
SAMPLED = {"do_sample": True}
STEADY = {
    "plain": {},
    "sampled": SAMPLED,
    "cut": SAMPLED | {"top_k": 0, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 1e-4, "top_h": 0.9},
    "xtc": SAMPLED | {"xtc_probability": 0.5, "renormalize_logits": True, "logprobs": 1, "processed_logprobs": True},
    "penalized": {"repetition_penalty": 1.2, "presence_penalty": 0.3, "no_repeat_ngram_size": 2, "dry_multiplier": 1.0},
    "ruled": {"sequence_bias": {(5,): 1.0}, "suppress_tokens": [7], "remove_invalid_values": True, "logprobs": 2},
    "constrained": {"regex": "[a-z]{999}", "eos_token_id": [2]},
}


class Waits(TorchFunctionMode):
    """The CPU's own kernels and the copies in `transfer` are let be."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        caller, name = sys._getframe(1).f_code.co_filename, function.__name__
        is_exempt = "/kernels/cpu/" in caller or caller.endswith("transfer.py")
        if not is_exempt and (name in _READS | _WRITES or (name.endswith("item__") and _index_waits(*arguments[1:]))):
            self.found.append(f"{name} in {caller}")
        return function(*arguments, **keywords or {})


def _index_waits(index, *value):
    parts = index if isinstance(index, tuple) else (index,)
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    sets_number = bool(tensors and value and not isinstance(value[0], torch.Tensor))
    return sets_number or any(isinstance(part, list) for part in parts) or any(t.dtype == torch.bool for t in tensors)


@pytest.fixture(scope="module")
def resources(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_num_threads", lambda _: None)
        late.patch(patch.setattr)
        return load_resources(str(tiny("llama")), engine_settings())


def running_engine(resources, modes):
    engine, intake = Engine(resources, lambda _: None), Intake(resources)
    for number, mode in enumerate(modes):
        config, output = build_config({"max_new_tokens": 50, "eos_token_id": [], **mode})
        request = engine_pb2.EngineRequest(inputs=token_inputs([40 + number, 41]), config=config, output=output)
        engine.submit(intake.accept(request, number))
    for _ in range(4):
        engine.step()
    return engine


def log_calls(monkeypatch, log, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: log.append(name) or original(*arguments))


@pytest.mark.parametrize("names", [*([name] for name in STEADY), list(STEADY)], ids="+".join)
@torch.inference_mode()
def test_a_step_waits_only_for_the_tokens_of_the_one_before(resources, monkeypatch, names):
    engine, log = running_engine(resources, [STEADY[name] for name in names] * 2), []
    for owner, name in [(Runner, "decode"), (Runner, "launch"), (Download, "wait")]:
        log_calls(monkeypatch, log, owner, name)
    with Waits() as waits:
        for _ in range(10):
            engine.step()
    assert waits.found == []
    # With no "launch", each step was one recording, from the embedding to the head.
    assert log == ["decode", "wait"] * 10
    assert resources.host.load == 2 * len(names)


def test_the_count_sees_what_waits():
    scores = torch.zeros(2, 3)
    with Waits() as waits:
        scores[[0]], scores.new_tensor([1]), scores.tolist(), bool(scores.any()), scores[scores > 0], scores[:1]
    assert len(waits.found) == 5
