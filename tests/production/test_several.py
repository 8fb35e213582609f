"""Several models, and several preprocessors, behind one port."""

import json
import os
import re
import signal
import urllib.request

import grpc
import psutil
import pytest

from engine_service.resources import load_resources
from engine_service.runtime import capacity
from tandem.settings.models import plan_models
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.generation_pb2 import GenerateBatchRequest, GetModelInfoRequest
from tests.preprocess_service.helpers import fails
from tests.production import cluster
from tests.production.calls import PROMPT, Code, request, stub
from tests.support import services
from tests.support.adapters import AdaptedOracle, flags, save_all
from tests.support.engines import engine_settings
from tests.support.fronts import announced
from tests.support.oracle import Oracle
from tests.tandem_cli.running import assert_one_line_failure, tandem

SMALL = {"device": "cpu", "threads": 1, "cache_tokens": 512, "eager": True}


def asking(model, tokens=8, **config):
    message = request(tokens, **config)
    message.model = str(model)
    return message


def tokens_of(response):
    return list(response.outputs[0].token_ids)


def expected(model):
    return Oracle(model).generate(PROMPT, max_new_tokens=8, min_new_tokens=8).tokens[0]


def children(server, module):
    """In the order in which they were started."""
    found = [each for each in psutil.Process(server.process.pid).children() if module in each.cmdline()]
    return sorted(found, key=lambda each: (each.create_time(), each.pid))


def connect_to_each(server, count):
    """A connection to each preprocessor. The kernel chooses, and the metrics tell which it chose."""
    found = {}
    for _ in range(200):
        before, connection = server.metrics(), stub(server)
        with fails(Code.NOT_FOUND):
            connection.Generate(asking("nobody"))
        (grown,) = (name for name, value in server.metrics().items() if "NOT_FOUND" in name and value > before[name])
        found[grown] = connection
        if len(found) == count:
            return [found[name] for name in sorted(found)]
    pytest.fail(f"only {list(found)} got a connection")


def test_serve_gives_each_model_an_engine_and_one_that_dies_takes_only_itself(tiny):
    first, second = tiny("llama"), tiny("gpt2")
    given = {
        "served_name": [f"chat={first}", f"old={second}", f"older={second}"],
        "flags_for": "old=--cache-tokens 256",
    }
    given |= {"preprocessors": 2, "metrics_port": 0, "http_port": 0}
    with services.serve(first, second, **given, **SMALL) as server:
        # Neither sizes its cache before both hold their weights.
        assert re.findall("INFO (Loading|Preparing)", server.log()) == ["Loading"] * 2 + ["Preparing"] * 2
        connections, answers = connect_to_each(server, 2), [expected(first), expected(second)]
        assert answers[0] != answers[1]
        for connection in connections:
            for answer, names in zip(answers, [("", "chat", first), ("old", "older", second)], strict=True):
                assert [tokens_of(connection.Generate(asking(name))) for name in names] == [answer] * 3
        batch = GenerateBatchRequest(model="old", requests=[asking("chat"), asking(""), asking("nobody")])
        replies = sorted(connections[1].GenerateBatch(batch), key=lambda reply: reply.index)
        assert [tokens_of(reply.response) for reply in replies[:2]] == answers
        assert "this server has 'chat', 'old', 'older'" in replies[2].failure.message

        infos = [connections[0].GetModelInfo(GetModelInfoRequest(model=name)) for name in ("", "older")]
        assert [(info.model, info.runtime["cache_tokens"]) for info in infos] == [("chat", "512"), ("older", "256")]
        assert list(infos[0].models) == ["chat", "old", "older"]
        metrics = server.metrics()
        assert [metrics[f'tandem_generated_tokens_total{{model="old",preprocessor="{n}"}}'] for n in "01"] == [24, 32]
        assert metrics['tandem_engine_generated_tokens_total{model="old"}'] == 56
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(8):
            with direct.open(announced(server, "v1") + "/models") as page:
                assert [each["id"] for each in json.load(page)["data"]] == ["chat", "old", "older"]

        engines = children(server, "tandem_cli.engine_process")
        engines[0].kill()
        services.wait_until(lambda: "the others go on" in server.log())
        for connection in connections:
            services.wait_until(lambda c=connection: f"The engine of {first} was killed" in refusal(c, "chat"))
            assert tokens_of(connection.Generate(asking("old"))) == answers[1]
            assert list(connection.GetModelInfo(GetModelInfoRequest(model="old")).models) == ["old", "older"]
        assert services.is_serving(server)

        workers = children(server, "preprocess_service.main")
        engines[1].kill()
        assert server.process.wait(60) == 1
        assert f"Error: The engine of {second} was killed" in server.log()
        assert "Traceback" not in server.log()
        assert len(workers) == 1 and not workers[0].is_running()


def refusal(connection, model):
    with pytest.raises(grpc.RpcError) as caught:
        connection.Generate(asking(model))
    assert caught.value.code() == Code.UNAVAILABLE
    return caught.value.details()


def test_a_preprocessor_apart_follows_the_engines_and_adapters_of_each_model(llama, tiny, new_engine, start, tmp_path):
    other, port = tiny("gpt2"), services.free_port()
    ours = save_all(llama, tmp_path / "ours", {"mine": {}, "both": {}})
    theirs = save_all(other, tmp_path / "theirs", {"both": {}, "yours": {}})
    first = new_engine(adapter=flags(ours))
    names, engines = [f"a={llama}", f"b={other}"], [f"{llama}={first}", f"b=127.0.0.1:{port}"]
    settings = PreprocessSettings(served_name=names, engine=engines)
    front = start(cluster.front(plan_models([str(llama), str(other)], settings)))
    connection = stub(front)
    assert not services.is_serving(front)
    assert tokens_of(connection.Generate(asking(""))) == expected(llama)
    assert str(port) in refusal(connection, "b")

    start(cluster.engine(other, port=port, adapter=flags(theirs)))
    services.wait_until(lambda: services.is_serving(front))
    assert list(connection.GetModelInfo(GetModelInfoRequest()).models) == ["a", "mine", "b", "yours"]
    for name, oracle in {
        "mine": AdaptedOracle(llama, ours["mine"]),
        "yours": AdaptedOracle(other, theirs["yours"]),
    }.items():
        answer = oracle.generate(PROMPT, max_new_tokens=8, min_new_tokens=8).tokens[0]
        assert tokens_of(connection.Generate(asking(name))) == answer

    first.process.kill()
    services.wait_until(lambda: not front.metrics()[f'tandem_link_up{{engine="{first}",model="a"}}'])
    assert services.is_serving(front)
    assert tokens_of(connection.Generate(asking("b"))) == expected(other)
    assert first in refusal(connection, "mine")
    with fails(Code.FAILED_PRECONDITION, "'both' is a name in both"):
        connection.Generate(asking("both"))
    assert list(connection.GetModelInfo(GetModelInfoRequest(model="yours")).models) == ["b", "yours"]


@pytest.mark.slow
def test_a_model_that_cannot_load_stops_the_start(llama, text_model):
    done = tandem("serve", llama, text_model, *services.as_flags(port=0, **SMALL))
    (error,) = (line for line in done.stderr.splitlines() if line.startswith("Error: "))
    assert (done.returncode, done.stdout) == (1, "")
    assert f"The engine of {text_model} cannot start" in error and "safetensors" in error


@pytest.mark.slow
def test_preprocessors_keep_their_port_to_themselves_and_drain_together(llama, new_engine, trap):
    engine = new_engine()
    with services.preprocess(llama, engine=engine, preprocessors=2, metrics_port=0, drain_seconds=60) as front:
        port = front.rpartition(":")[2]
        assert_one_line_failure(tandem("preprocess", llama, "--preprocessors", 2, "--port", port), "--port", port)
        first, second = connect_to_each(front, 2)
        trap.arm()
        call = second.Generate.future(asking("", 20, **trap.at(15)))
        trap.caught(engine)
        front.process.terminate()
        services.wait_until(lambda: "Finishing 1 requests" in front.log())
        assert "shutting down" in refusal(first, "")
        trap.release()
        assert len(tokens_of(call.result())) == 20
        assert front.process.wait(30) == 0
        assert "Traceback" not in front.log()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "status"), [("first", -signal.SIGKILL), ("second", 1)])
def test_preprocessors_end_together(llama, victim, status):
    with services.preprocess(llama, preprocessors=2) as front:
        (second,) = children(front, "preprocess_service.main")
        os.kill(front.process.pid if victim == "first" else second.pid, signal.SIGKILL)
        assert front.process.wait(30) == status
        services.wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
        assert ("Error: Preprocessor 1 was killed" in front.log()) == (victim == "second")


def test_engines_that_share_a_device_divide_its_free_memory(llama, monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda _: 2**25)
    settings = engine_settings(cache_tokens=None, eager=True, threads=1)
    alone, one_of_two = (load_resources(str(llama), settings, lambda n=n: n).main.cache_tokens for n in (1, 2))
    assert alone == pytest.approx(2 * one_of_two, abs=32)
