"""One model over two launchers, as on two machines. Both are on loopback, and sum with gloo."""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings
from tandem.settings.torchrun import local_ranks, torchrun_placement
from tandem_client import Client
from tests.support import services
from tests.support.engines import Direct
from tests.support.family_checks import GROWING, check_all, draw_cases
from tests.support.oracle import Oracle


class Machine:
    def __init__(self, number, port, log_file, command, model, **flags):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        defaults = {"port": 0, "tensor_parallel": 2, "device": "cpu", "threads": 1, "cache_tokens": 256}
        arguments = [*launcher, "-m", "tandem", command, str(model), *services.as_flags(**defaults | flags)]
        self._log_file = log_file
        with log_file.open("w") as log:
            environment = services.environment({"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"})
            self.launcher = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)

    def log(self):
        return self._log_file.read_text()

    def rank(self):
        (process,) = psutil.Process(self.launcher.pid).children()
        return process

    def address(self):
        def announced():
            assert self.launcher.poll() is None, self.log()
            return re.search(r" is serving .* on (\S+)\n", self.log())

        return services.wait_until(announced, 300)[1]

    def kill(self):
        if self.launcher.poll() is None:
            for process in psutil.Process(self.launcher.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.launcher.kill()
        self.launcher.wait()
        sys.stderr.write(self.log())


@pytest.fixture
def machine(tmp_path):
    port = services.free_port()
    with ExitStack() as stack:

        def start(number, command, model, **flags):
            started = Machine(number, port, tmp_path / f"{number}.log", command, model, **flags)
            stack.callback(started.kill)
            return started

        yield start


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_two_machines_give_the_tokens_of_one_and_fail_together(tiny, machine, victim):
    model = tiny("llama")
    machines = [machine(number, "engine", model, eager=True) for number in range(2)]
    oracle, address = Oracle(model), machines[0].address()
    with services.channel(address) as channel:
        engine = Direct(channel, address, None)
        check_all(engine, oracle, draw_cases(oracle, 0, 6) + GROWING[:4])
        assert engine.info().runtime["tensor_parallel"] == "2"
    machines[victim].rank().kill()
    assert [each.launcher.wait(60) for each in machines] == [1, 1]
    assert re.search(f"CRITICAL Rank {victim} has (died|failed)", machines[1 - victim].log())


@pytest.mark.slow
def test_an_idle_engine_notices_a_machine_that_has_fallen_silent(tiny, machine):
    machines = [machine(number, "engine", tiny("llama")) for number in range(2)]
    machines[0].address()
    machines[1].rank().suspend()
    assert machines[0].launcher.wait(120) == 1
    assert "Rank 1 has died or fallen silent" in machines[0].log()


@pytest.mark.slow
def test_serve_spans_machines_and_a_signal_to_any_rank_drains_them_all(tiny, machine):
    machines = [machine(number, "serve", tiny("llama")) for number in range(2)]
    stream = Client(machines[0].address()).stream("the fox", max_new_tokens=100, eos_token_id=[])
    next(iter(stream))
    machines[1].rank().send_signal(signal.SIGTERM)
    assert stream.result().usage.generated_tokens == 100
    assert [each.launcher.wait(60) for each in machines] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        ("llama", {"kv_bits": 16}, "its --kv-bits is 16, and that of rank 0 is auto"),
        ("llama-uneven", {}, "its weights are not those"),
        (None, {}, "no-such-folder"),
    ],
)
def test_a_rank_that_differs_is_named(tiny, machine, tmp_path, model, flags, reason):
    first = machine(0, "engine", tiny("llama"))
    second = machine(1, "engine", tiny(model) if model else tmp_path / "no-such-folder", **flags)
    assert [each.launcher.wait(300) for each in (first, second)] == [1, 1]
    assert re.search(f"Error: Rank 1 cannot start: .*{reason}", first.log())


def test_only_a_split_engine_heeds_torchrun(monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}
    for name, value in (variables | {"LOCAL_WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert torchrun_placement(EngineSettings()) is None
    assert torchrun_placement(EngineSettings(tensor_parallel=4)) == (3, 1, 2)
    assert local_ranks(EngineSettings(tensor_parallel=4)) == 2
    with pytest.raises(StartupError, match="is 2, but torchrun started 4"):
        torchrun_placement(EngineSettings(tensor_parallel=2))
