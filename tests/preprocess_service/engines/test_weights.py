"""Engines with one tokenizer but different weights never answer behind one preprocessor."""

from contextlib import ExitStack

import grpc
import pytest

from tests.preprocess_service.helpers import fails, request, stub
from tests.preprocess_service.scripted_engine import ScriptedEngine
from tests.support import services


@pytest.fixture
def new_engine(front):
    """Gives a scripted engine that answers with its name."""

    def start(name, digest):
        engine = ScriptedEngine(front.engine.info.fingerprint)
        engine.info.weights_digest = digest
        engine.script = lambda submission: submission.finish({"text_bytes": name.encode()})
        engine.start()
        stack.callback(engine.stop)
        return engine

    with ExitStack() as stack:
        yield start


def answers(front):
    """Idle engines take turns, so these come from all that are in use."""
    return {stub(front).Generate(request()).outputs[0].text for _ in range(12)}


def test_the_stranger_is_refused_until_it_is_the_only_kind_left(new_engine, text_model):
    first, stranger = new_engine("first", "aaaa"), new_engine("stranger", "bbbb")
    with services.preprocess(text_model, engine=[first.address, stranger.address], metrics_port=0) as front:
        assert answers(front) == {"first"}
        assert front.log().count(f"{stranger.address} serves scripted with other weights") == 1
        assert [front.metrics()[f'tandem_link_up{{engine="{each.address}"}}'] for each in (first, stranger)] == [1, 0]

        first.stop()
        services.wait_until(lambda: not services.is_serving(front))
        with fails(grpc.StatusCode.UNAVAILABLE, first.address, "weights_digest is bbbb"):
            stub(front).Generate(request())
        first.start()
        services.wait_until(lambda: services.is_serving(front))
        assert answers(front) == {"first"}

        first.stop()
        services.wait_until(lambda: not services.is_serving(front))
        first.info.weights_digest = "bbbb"
        first.start()
        services.wait_until(lambda: services.is_serving(front))
        assert answers(front) == {"first", "stranger"}
        assert "No engine has the earlier weights" in front.log()


def test_engines_that_agree_or_name_no_weights_are_all_used(new_engine, text_model):
    digests = {"unnamed": "", "one": "aaaa", "stranger": "bbbb", "two": "aaaa"}
    addresses = [new_engine(name, digest).address for name, digest in digests.items()]
    with services.preprocess(text_model, engine=addresses) as front:
        assert answers(front) == {"unnamed", "one", "two"}
