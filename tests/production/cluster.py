"""Services in processes of their own, forked from one that has done the slow imports, so that a test can kill them."""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import grpc
import pytest

from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tests.support.engines import engine_settings
from tests.support.services import Service

PLUGINS = str(Path(__file__).with_name("faults.py"))
_FORKS = multiprocessing.get_context("forkserver")
# A process has one fork server, so this list replaces that of tests.support.engines, and must cover it.
_FORKS.set_forkserver_preload(
    [
        *("engine_service.server.service", "transformers.models.auto.tokenization_auto", "transformers.modeling_utils"),
        *("engine_service.main", "preprocess_service.main", "preprocess_service.fronts.grpc.servicer", __name__),
    ]
)


def _run(kind, model, listen, settings, environment, log_file, pipe):
    from engine_service.main import run as run_engine
    from preprocess_service.main import run as run_front
    from tandem.telemetry.logs import start_logging

    os.environ.update(environment)
    os.dup2(os.open(log_file, os.O_WRONLY | os.O_APPEND), 2)
    start_logging(listen.log_format)
    (run_engine if kind == "engine" else run_front)(model, listen, settings, pipe.send)


@contextmanager
def _fork(kind, model, make_settings, values, env):
    listening = {field.name: values.pop(field.name) for field in fields(ListenSettings) if field.name in values}
    listen = ListenSettings(**{"port": 0, "metrics_port": 0} | listening)
    with tempfile.NamedTemporaryFile(prefix=f"tandem-{kind}-", suffix=".log") as log:
        ours, theirs = _FORKS.Pipe()
        arguments = (
            kind,
            model if isinstance(model, list) else str(model),
            listen,
            make_settings(**values),
            env or {},
            log.name,
            theirs,
        )
        process = _FORKS.Process(target=_run, args=arguments)
        process.start()
        theirs.close()
        try:
            service = Service(ours.recv())
            service.process, service.log_file = process, Path(log.name)
            service.port = int(service.rpartition(":")[2])
            yield service
        finally:
            process.kill()
            process.join()
            # pytest shows this when a test fails.
            sys.stderr.write(Path(log.name).read_text(errors="replace"))


def engine(model, env=None, **values):
    """Takes the fields of both ListenSettings and EngineSettings."""
    defaults = {"eager": True, "threads": 1, "plugin": [PLUGINS]}
    return _fork("engine", model, engine_settings, defaults | values, env)


def front(model, *engines, env=None, **values):
    """`model` may be a list of ModelPlan, which name their own engines."""
    return _fork("front", model, PreprocessSettings, {"engine": list(map(str, engines)), **values}, env)


def exit_status(service):
    service.process.join(60)
    return service.process.exitcode


def tool(name):
    if (path := shutil.which(name)) is None:
        problem = f"{name} is not on PATH; scripts/install_toolchains.sh installs it"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)
    return path


def count(service, name, status):
    return service.metrics()[f'{name}_total{{status="{grpc.StatusCode[status].name}"}}']


def moved_ids(*fronts):
    return [found for each in fronts for found in re.findall(r'has moved .* request_id="(.*?)"', each.log())]
