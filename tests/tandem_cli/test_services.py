"""tandem serve, engine and preprocess: flags, failures to start, and ending together."""

import dataclasses
import signal
import subprocess
import sys

import psutil
import pytest
import typer

from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem_cli.app import app
from tandem_cli.services import NOT_FOR_SERVE
from tandem_client import Client
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem


def test_every_setting_is_a_flag_and_every_flag_has_a_variable():
    def names(*kinds):
        return {"model"} | {field.name for kind in (ListenSettings, *kinds) for field in dataclasses.fields(kind)}

    commands = typer.main.get_command(app).commands
    flags = {name: {parameter.name for parameter in command.params} for name, command in commands.items()}
    several = {"more_models", "flags_for"}
    assert flags["engine"] == names(EngineSettings)
    assert flags["preprocess"] == names(PreprocessSettings) | several
    assert flags["serve"] == names(EngineSettings, PreprocessSettings) - NOT_FOR_SERVE | several
    operands = ("prompt", "source", "output")
    for name, command in commands.items():
        for parameter in (each for each in command.params if each.name not in operands):
            is_called_model = parameter.opts == ["--model"] and name != "loadtest"
            variable = "CALL_MODEL" if is_called_model else parameter.opts[0].lstrip("-").replace("-", "_").upper()
            assert parameter.envvar == f"TANDEM_{variable}"


@pytest.mark.parametrize("command", ["serve", "preprocess"])
def test_a_taken_port_is_reported_before_the_model_is_looked_for(front, command):
    done = tandem(command, "no/such/model", env={"TANDEM_PORT": front.partition(":")[2]})
    assert_one_line_failure(done, front, "port is taken")


@pytest.mark.parametrize("command", ["serve", "preprocess", "engine"])
def test_a_wrong_model_is_one_line(command):
    assert_one_line_failure(tandem(command, "./no/such/folder", "--port", 0), "./no/such/folder")


def test_serve_reports_why_its_engine_could_not_start(text_model):
    done = tandem("serve", text_model, "--port", 0, "--eager")
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    (error,) = (line for line in done.stderr.splitlines() if line.startswith("Error: "))
    assert "safetensors" in error


def test_a_bad_template_is_one_line(text_model, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("a\n{% for m in messages %}")
    assert_one_line_failure(tandem("preprocess", text_model, "--port", 0, "--chat-template", template), "line 2")


@pytest.mark.parametrize(("command", "module"), [("serve", "torch"), ("engine", "torch"), ("preprocess", "av")])
def test_a_missing_extra_is_one_line(command, module):
    code = f"import sys; sys.modules[{module!r}] = None; from tandem_cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, command, "model"], capture_output=True, text=True)
    assert_one_line_failure(done, module, f"tandem-llm[{command}]")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [("parent", signal.SIGINT, 0), ("parent", signal.SIGKILL, -signal.SIGKILL), ("engine", signal.SIGKILL, 1)],
)
def test_the_two_processes_end_together(tiny, victim, number, status):
    with services.serve(tiny("llama"), eager=True, threads=1, env={"TANDEM_CACHE_TOKENS": "512"}) as server:
        assert len(Client(server).generate("the fox", max_new_tokens=3, eos_token_id=[]).token_ids) == 3
        (engine,) = psutil.Process(server.process.pid).children()
        (engine if victim == "engine" else server.process).send_signal(number)
        assert server.process.wait(60) == status
        services.wait_until(lambda: has_ended(engine))
        assert "Traceback" not in server.log()
        assert ("Error: The engine was killed" in server.log()) == (victim == "engine")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_they_end_together_while_still_loading(tiny, number):
    command = [*services.TANDEM, "serve", tiny("llama"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        (engine,) = services.wait_until(psutil.Process(server.pid).children)
        server.send_signal(number)
        services.wait_until(lambda: has_ended(engine))
        assert "Traceback" not in server.stderr.read()
