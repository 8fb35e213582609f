"""The commands that run services. Each imports its service late, because the base install lacks their needs."""

import dataclasses
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Annotated

from typer import Argument

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem.settings.torchrun import torchrun_placement
from tandem.telemetry.logs import start_logging
from tandem_cli.engine_process import EngineProcesses
from tandem_cli.model_flags import FlagsFor, plan
from tandem_cli.terminal import fail, printable

_MODEL_HELP = "A hub name, a folder, a GGUF file, or one on the hub as in owner/repository:Q4_K_M."
Model = Annotated[str, Argument(help=_MODEL_HELP, envvar="TANDEM_MODEL", metavar="MODEL")]
MoreModels = Annotated[
    list[str] | None,
    Argument(help="Further models, behind the same ports.", envvar="TANDEM_MORE_MODELS", metavar="[MODEL]..."),
]

# `serve` has an engine of its own, and secures the way to it by itself.
NOT_FOR_SERVE = {"resolve_seconds", "engine", "engine_api_key", "engine_api_key_file", "engine_tls"}
NOT_FOR_SERVE |= {f"engine_tls_{name}" for name in ("ca", "cert", "key", "name")}

_SHARED_MODULES = ["grpc_health", "grpc_reflection", "huggingface_hub", "tokenizers", "transformers", "uvloop"]
_SHARED_MODULES += ["gguf", "opentelemetry", "prometheus_client"]
_PREPROCESS_MODULES = [*_SHARED_MODULES, "av", "cachetools", "jinja2", "num2words", "PIL"]
_ENGINE_MODULES = [*_SHARED_MODULES, "cachetools", "llguidance", "psutil", "safetensors", "torch", "xxhash"]


def serve(
    model: Model,
    listen: ListenSettings,
    computing: EngineSettings,
    front: PreprocessSettings,
    more_models: MoreModels = None,
    flags_for: FlagsFor = None,
) -> None:
    """Run both services: a preprocessor, and an engine for each model."""
    models = [model, *(more_models or ())]
    # Any local process can reach an engine's port, so it takes only a key that these processes alone know.
    key = secrets.token_urlsafe(32)
    front = dataclasses.replace(front, engine_api_key=key)
    with _service("serve", _ENGINE_MODULES + _PREPROCESS_MODULES, listen):
        plans, engines = plan(models, front, computing, flags_for, NOT_FOR_SERVE)
        placements = list(filter(None, map(torchrun_placement, engines.values())))
        if placements and more_models:
            raise StartupError("torchrun starts the ranks of one model; run an engine for each, behind a preprocessor")
        if placements and placements[0].rank:
            return engine(model, listen, engines[model])
        with EngineProcesses(engines, _for_own_engine(listen, key)) as processes:
            from preprocess_service.main import run

            run(plans, listen, front, _announcer("Tandem", *models), start_engines=processes.start_all)


def engine(model: Model, listen: ListenSettings, settings: EngineSettings) -> None:
    """Run the engine service, which holds the model."""
    with _service("engine", _ENGINE_MODULES, listen):
        from engine_service.main import run

        run(model, listen, settings, _announcer("The engine", model))


def preprocess(
    model: Model,
    listen: ListenSettings,
    settings: PreprocessSettings,
    more_models: MoreModels = None,
    flags_for: FlagsFor = None,
) -> None:
    """Run the preprocessing service, which callers talk to."""
    models = [model, *(more_models or ())]
    with _service("preprocess", _PREPROCESS_MODULES, listen):
        from preprocess_service.main import run

        plans, _ = plan(models, settings, None, flags_for, set())
        run(plans, listen, settings, _announcer("The preprocessor", *models))


def _for_own_engine(listen: ListenSettings, key: str) -> ListenSettings:
    return dataclasses.replace(
        listen,
        host="127.0.0.1",
        port=0,
        api_key=[key],
        api_key_file=None,
        tls_cert=None,
        tls_key=None,
        tls_client_ca=None,
        metrics_port=None if listen.metrics_port is None else 0,
        log_requests=False,
    )


def _announcer(subject: str, *models: str) -> Callable[[str], None]:
    return lambda address: print(f"{subject} is serving {printable(', '.join(models))} on {address}", flush=True)


@contextmanager
def _service(extra: str, modules: list[str], listen: ListenSettings) -> Iterator[None]:
    missing = next((module for module in modules if find_spec(module) is None), None)
    if missing:
        fail(f'tandem {extra} needs {missing}, which is not installed: pip install "tandem-llm[{extra}]"')
    start_logging(listen.log_format)
    # Until the service installs its own handlers, either signal interrupts its loading.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except StartupError as error:
        fail(str(error))
    except KeyboardInterrupt:
        pass
