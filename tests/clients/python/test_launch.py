"""tandem_client.launch, with real processes."""

import asyncio
import io
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress

import grpc
import psutil
import pytest
from typer.main import get_group

from tandem_cli.app import app
from tandem_cli.launched import as_arguments
from tandem_client import AsyncClient, Client, LaunchError, TandemError, launch
from tests.support import services

SMALL = {"eager": True, "threads": 1, "cache_tokens": 512}


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def mute_proxy():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


async def test_a_private_server_in_a_notebook(tiny, monkeypatch, mute_proxy):
    """A running loop, a stderr with no descriptor, a proxy, and a launch from a thread that ends before the server."""
    monkeypatch.setenv("TANDEM_HOST", "127.0.0.2")
    monkeypatch.setenv("TANDEM_API_KEY", "shared")
    monkeypatch.setenv("TANDEM_METRICS_PORT", "0")
    monkeypatch.setenv("TANDEM_MORE_MODELS", "/no/such/model")
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{mute_proxy}")
    monkeypatch.setenv("no_grpc_proxy", "")
    model, before = tiny("llama"), descendants()
    with redirect_stderr(io.StringIO()) as shown, ThreadPoolExecutor(1) as pool:
        client = pool.submit(launch, model, max_sequences=2, timeout=60, **SMALL).result()
    with client:
        started = descendants() - before
        assert shown.getvalue().startswith(f"Starting {model}\n")
        assert f"on {client.target}\n" in shown.getvalue()
        listening = [each.laddr.ip for p in started for each in p.net_connections() if each.status == "LISTEN"]
        assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2
        assert not any(client.api_key in " ".join(process.cmdline()) for process in started)
        for key in (None, "shared"):
            with Client(client.target, api_key=key) as stranger, pytest.raises(TandemError) as refusal:
                stranger.info()
            assert refusal.value.code == grpc.StatusCode.UNAUTHENTICATED

        result = client.generate("the fox", max_new_tokens=3, min_new_tokens=3)
        assert len(result.token_ids) == 3
        async with AsyncClient(client.target, api_key=client.api_key) as other:
            again = await asyncio.wait_for(other.generate("the fox", max_new_tokens=3, min_new_tokens=3), 60)
        assert again.token_ids == result.token_ids
        with pytest.raises(TandemError, match="num_beams"):
            client.generate("the fox", num_beams=3)
        assert client.failure is None
    assert not any(map(is_alive, started))


@pytest.mark.slow
def test_several_models(tiny):
    before = descendants()
    with launch(tiny("llama"), tiny("t5"), quiet=True, **SMALL) as client:
        started, names = descendants() - before, client.info().models
        assert names == [str(tiny("llama")), str(tiny("t5"))]
        with Client(client.target, api_key=client.api_key, model=names[1]) as second:
            assert second.info().is_encoder_decoder
    assert len(started) >= 3
    assert not any(map(is_alive, started))


CALLER = """
import os, sys, time
import tandem_client

client = tandem_client.launch(sys.argv[1], eager=True, threads=1, cache_tokens=512)
try:
    print("ready", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    # As a data loader's worker does, the fork holds every pipe of its parent.
    fork = os.fork()
    if fork:
        print(client.generate("a", max_new_tokens=2, min_new_tokens=2).usage.generated_tokens, fork, flush=True)
    time.sleep(600)
"""


def test_the_server_outlives_an_interrupt_and_not_a_kill(tiny):
    command = [sys.executable, "-c", CALLER, tiny("llama")]
    variables = services.environment({"GRPC_ENABLE_FORK_SUPPORT": "0"})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, env=variables) as caller:
        try:
            assert caller.stdout.readline() == "ready\n"
            pair = descendants(caller.pid)
            assert len(pair) >= 2
            os.killpg(caller.pid, signal.SIGINT)
            tokens, fork = map(int, caller.stdout.readline().split())
            assert tokens == 2
            caller.kill()
            services.wait_until(lambda: not any(map(is_alive, pair)))
            assert is_alive(psutil.Process(fork))
        finally:
            os.killpg(caller.pid, signal.SIGKILL)


@pytest.mark.slow
def test_an_interrupt_during_the_start_leaves_nothing(tiny):
    model, before, started = tiny("llama"), descendants(), set()

    def interrupt():
        services.wait_until(lambda: len(descendants() - before) >= 2)
        started.update(descendants() - before)
        os.kill(os.getpid(), signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            launch(model, quiet=True, **SMALL)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert started
    assert not any(map(is_alive, started))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "config.json"),
        ({"precison": "int8"}, "precison is not a flag .* did you mean precision"),
        pytest.param({"precision": "int3"}, "--precision.*int3", marks=pytest.mark.slow),
        ({"start_timeout": 0.01}, "not ready within"),
    ],
)
def test_a_failed_start_gives_its_cause(tmp_path, capsys, flags, cause):
    before = descendants()
    with pytest.raises(LaunchError, match=cause):
        launch(tmp_path, quiet=True, **flags)
    assert not descendants() - before
    assert not capsys.readouterr().err


def test_no_flag_opens_the_server():
    with pytest.raises(TypeError, match="private"):
        launch("model", host="127.0.0.2")


def test_keywords_become_flags(monkeypatch):
    serve = get_group(app).commands["serve"]
    monkeypatch.setenv("TANDEM_EAGER", "1")
    flags = {"eager": False, "no_prefix_cache": True, "plugin": ["a", "-b"], "threads": 2}
    values = serve.make_context("serve", [*as_arguments(flags, serve), "model"]).params
    assert (values["eager"], list(values["plugin"]), values["threads"]) == (False, ["a", "-b"], 2)
    assert "--no-prefix-cache" in as_arguments(flags, serve)
    for wrong in ({"eager": "no"}, {"threads": [1, 2]}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            as_arguments(wrong, serve)
