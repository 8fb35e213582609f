"""Several engines: affinity, load, and names that stand for changing addresses."""

import asyncio
import socket

import pytest

from preprocess_service.engines.fleet import Engines
from tandem.errors import StartupError
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.engine_pb2 import EngineRequest
from tests.preprocess_service.scripted_engine import ScriptedEngine
from tests.production import cluster
from tests.production.calls import request, stub
from tests.support import services


@pytest.fixture(scope="module")
def engines(llama, trap):
    with cluster.engine(llama, trap.env) as first, cluster.engine(llama, trap.env) as second:
        yield first, second


def served(engines):
    return [cluster.count(engine, "tandem_engine_requests", "OK") for engine in engines]


def test_a_prefix_finds_its_cache_through_either_preprocessor(engines, new_front):
    fronts, before = [new_front(*engines), new_front(*reversed(engines))], served(engines)
    for topic in range(10, 34):
        ids = [topic, *range(40, 80)]
        assert stub(fronts[0]).Generate(request(1, ids)).usage.cached_tokens == 0
        for front in fronts:
            assert stub(front).Generate(request(1, [*ids, 9, 9])).usage.cached_tokens == 32
    assert all(now > then for now, then in zip(served(engines), before, strict=True))


def test_load_outweighs_affinity(front, start, text_model):
    engines = [ScriptedEngine(front.engine.info.fingerprint) for _ in range(2)]
    taken = []
    for engine in engines:
        engine.script = lambda _, engine=engine: taken.append(engine)
        engine.start()
    connection = stub(start(cluster.front(text_model, *(engine.address for engine in engines))))
    calls = []
    for _ in range(40):
        calls.append(connection.GenerateStream(request(ids=list(range(10, 50)))))
        services.wait_until(lambda: len(taken) == len(calls))
    assert taken[:5] == [taken[0]] * 5
    assert min(taken.count(engine) for engine in engines) >= 15
    for engine in engines:
        engine.stop()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def test_a_name_is_followed_to_all_its_addresses_and_others_load_counts(monkeypatch):
    port, scripted, listed, serving = services.free_port(), {}, ["127.0.0.2"], []
    for host in ("127.0.0.2", "127.0.0.3"):
        scripted[host] = engine = ScriptedEngine("same")
        engine.host, engine.port = host, port
        engine.start()

    def look_up(host, port, **_):
        assert host == "engines.test"
        if not listed:
            raise socket.gaierror("no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in listed]

    async def set_serving(value):
        serving.append(value)

    def chosen():
        return {engines.choose(EngineRequest(), ()).address.partition(":")[0] for _ in range(4)}

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    engines = Engines(PreprocessSettings(engine=[f"engines.test:{port}"], resolve_seconds=0.1), set_serving)
    await engines.start("same")
    assert (chosen(), serving[-1]) == ({"127.0.0.2"}, True)
    listed.append("127.0.0.3")
    await until(lambda: len(chosen()) == 2)
    scripted["127.0.0.3"].info.load.waiting_requests = 7
    await until(lambda: chosen() == {"127.0.0.2"})
    listed.remove("127.0.0.2")
    await until(lambda: list(engines.links) == [f"127.0.0.3:{port}"])

    listed.clear()
    rounds = len(serving)
    await until(lambda: len(serving) > rounds + 2)
    assert (chosen(), serving[-1]) == ({"127.0.0.3"}, True)
    await engines.close()
    for engine in scripted.values():
        engine.stop()


async def test_an_engine_that_is_not_in_use_cannot_turn_an_adapters_name_into_the_bare_models():
    """As when `tandem engine sql` is being replaced by `tandem engine base --adapter sql=sql`."""
    new, old = ScriptedEngine("same"), ScriptedEngine("same")
    new.info.model, new.info.weights_digest, new.info.adapters[:] = "base", "new", ["sql"]
    old.info.model, old.info.weights_digest = "sql", "old"
    for engine in (new, old):
        engine.start()
    engines = Engines(PreprocessSettings(engine=[new.address, old.address]), lambda _: asyncio.sleep(0))
    await engines.start("same")
    found = [engines.in_use(), engines.calls_its_model("base"), engines.calls_its_model("sql")]
    await engines.close()
    for engine in (new, old):
        engine.stop()
    assert found == [{new.address: True, old.address: False}, True, False]


@pytest.mark.parametrize("text", ["host", "host:", ":1", "host:0", "host:99999", "a:1,b:2", "http://host:1"])
def test_a_malformed_engine_address_is_named(text):
    with pytest.raises(StartupError, match=r"--engine: got .* HOST:PORT"):
        Engines(PreprocessSettings(engine=[text]), None)
