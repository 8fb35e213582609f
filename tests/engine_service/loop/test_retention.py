"""A request's logits are a view of the whole step's, so holding on to them holds every other request's too."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.resources import load_resources
from tandem.v1 import engine_pb2
from tests.support.engines import engine_settings, token_inputs


@pytest.mark.parametrize(
    "mode",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "forks", "beams", "lookup"],
)
@pytest.mark.parametrize("logprobs", [None, 2])
def test_running_requests_keep_no_old_logits(tiny, monkeypatch, mode, logprobs):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    resources = load_resources(str(tiny("llama")), engine_settings())
    runner, made = resources.main.runners[resources.main.lane], []
    run = runner.launch

    def watched(*arguments, **keywords):
        logits = run(*arguments, **keywords)
        made.append(StorageWeakRef(logits.untyped_storage()))
        return logits

    runner.launch = watched
    engine, intake = Engine(resources, lambda _: None), Intake(resources)
    config = {"max_new_tokens": 100, "eos_token_id": {}, **mode}
    with torch.inference_mode():
        for number in range(10):
            request = engine_pb2.EngineRequest(
                inputs=token_inputs([40 + number, 41]), config=config, output={"logprobs": logprobs}
            )
            engine.submit(intake.accept(request, number))
            engine.step()
    assert len(engine.scheduler.running) == len(made) == 10
    assert [storage.expired() for storage in made[:-2]] == [True] * 8
