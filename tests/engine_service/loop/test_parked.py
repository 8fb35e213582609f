"""Requests that sit out steps, and the others beside them. The tests take the engine's steps themselves."""

import threading
import time

import pytest
import torch

from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.models.pausing import may_pause
from engine_service.resources import load_resources
from engine_service.strategies import beam
from tandem.v1.engine_pb2 import EngineRequest
from tests.engine_service.runtime.test_embedding import picture
from tests.support.engines import engine_settings, token_inputs

TEXT = token_inputs([40, 41])


class Stepped:
    """An engine whose tower ends no picture until `may_end` is set."""

    def __init__(self, resources):
        self.reports, self.begun, self.ended, self.may_end = [], [], [], threading.Event()
        self.engine, self._intake = Engine(resources, self.reports.extend), Intake(resources)
        self._tower = resources.main.model.decoder.media_tower

    def held_tower(self, pixels):
        self.begun.append(pixels)
        try:
            while not self.may_end.is_set():
                time.sleep(0.02)
                may_pause()
        finally:
            self.ended.append(pixels)
        return self._tower(pixels)

    def submit(self, inputs, **config):
        config = {"max_new_tokens": 20, "eos_token_id": {}, **config}
        task = self._intake.accept(EngineRequest(inputs=inputs, config=config), None)
        task.submission = task
        self.engine.submit(task)
        return task

    @torch.inference_mode()
    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def finish(self, *tasks):
        """Returns each one's outputs, as they were sent."""
        self.may_end.set()
        while not set(tasks) <= {report.submission for report in self.reports if report.summary or report.error}:
            self.step()
        assert not any(report.error for report in self.reports)
        found = {task: {} for task in tasks}
        for report in self.reports:
            for delta in report.deltas if report.submission in found else ():
                found[report.submission].setdefault(delta.index, []).extend(delta.tokens)
        return list(found.values())


@pytest.fixture
def stepped(tiny, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    resources = load_resources(str(tiny("idefics3")), engine_settings(eager=True))
    stepped = Stepped(resources)
    resources.main.model.decoder.media_tower = stepped.held_tower
    yield stepped
    # Cancels what is left.
    stepped.engine.stop()
    stepped.engine.run()


def test_a_queue_of_pictures_takes_no_step_from_the_others(stepped):
    text = stepped.submit(TEXT)
    shades = range(0, 240, 40)
    pictured = [stepped.submit(picture(shade), use_cache=False) for shade in shades]
    stepped.step(len(shades))
    assert len(text.request.output(0).tokens) == len(shades)
    together = stepped.finish(text, *pictured)
    assert together == [stepped.finish(stepped.submit(each))[0] for each in (TEXT, *map(picture, shades))]


def test_a_picture_goes_on_while_any_request_waits_for_it(stepped):
    first, second = stepped.submit(picture(9)), stepped.submit(picture(9))
    stepped.step(2)
    stepped.engine.cancel(first)
    stepped.step(2)
    stepped.finish(second)
    assert len(stepped.begun) == 1


def test_a_loop_that_dies_leaves_no_thread_waiting(stepped, monkeypatch):
    stepped.submit(picture(9))
    stepped.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stepped.engine.scheduler, "plan", lambda: 1 / 0)
        stepped.engine.run()
    assert len(stepped.ended) == 1


def test_beams_send_very_many_tokens_over_several_steps(stepped, monkeypatch):
    config = {"num_beams": 4, "num_return_sequences": 4, "repetition_penalty": 1.1}
    at_once = stepped.finish(stepped.submit(TEXT, **config))
    monkeypatch.setattr(beam, "_MOST_SENT_A_STEP", 7)
    stepped.reports.clear()
    assert stepped.finish(stepped.submit(TEXT, **config)) == at_once
    assert max(sum(len(delta.tokens) for delta in report.deltas) for report in stepped.reports) == 7
    assert not stepped.engine.resources.main.held_tokens
