"""--flags-for: flags that hold for one of a command's models."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any

from typer import Option, Typer
from typer.main import get_command

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings
from tandem.settings.models import ModelPlan, S, place_of, plan_models, settings_at
from tandem.settings.preprocess import PreprocessSettings
from tandem_cli.flags import with_flags

FlagsFor = Annotated[
    list[str] | None,
    Option(help='Flags for one model alone, as in MODEL="--precision int8". May be repeated.', metavar="MODEL=FLAGS"),
]

_OF_THE_WHOLE_FRONT = "engine|http_port|cors_origin|preprocessors|served_name|max_requests|batch_.*|max_batch_size"


def plan(
    models: Sequence[str],
    front: PreprocessSettings,
    computing: EngineSettings | None,
    flags_for: Sequence[str] | None,
    without: set[str],
) -> tuple[list[ModelPlan], dict[str, EngineSettings]]:
    """Each model's settings: in the preprocessor, and with `computing` in its engine. `without` is as the command's."""
    plans = plan_models(models, front)
    engines = {model: settings_at(place, computing) for place, model in enumerate(models)} if computing else {}
    # A model's flags are read together, so that one which repeats, such as --adapter, keeps all its values.
    words: dict[int, list[str]] = {}
    for text in flags_for or ():
        name, _, flags = text.partition("=")
        words.setdefault(place_of(name, plans, "--flags-for"), []).extend(_split(flags, name))
    for place, own in words.items():
        owner = plans[place]
        values = _parse(own, owner.name, without, has_engine=computing is not None)
        owner.settings = _with(owner.settings, values)
        if computing:
            engines[owner.source] = _with(engines[owner.source], values)
    _refuse_shared_names(plans, engines)
    return plans, engines


def _refuse_shared_names(plans: Sequence[ModelPlan], engines: Mapping[str, EngineSettings]) -> None:
    owners = {name: each.source for each in plans for name in (each.source, *each.aliases)}
    for model, settings in engines.items():
        names = [text.partition("=")[0] for text in settings.adapter or ()]
        if name := next((name for name in names if name in owners), None):
            raise StartupError(f"--adapter: {name!r} is a name of {owners[name]} already")
        owners |= dict.fromkeys(names, model)


def _with(settings: S, values: dict[str, Any]) -> S:
    """A flag that repeats adds to the command's values, and any other replaces the command's."""
    for name in values.keys() & {field.name for field in fields(settings)}:
        value = values[name]
        added: Any = [*(getattr(settings, name) or ()), *value] if isinstance(value, list) else value
        settings = replace(settings, **{name: added})
    return settings


def _split(flags: str, model: str) -> list[str]:
    try:
        words = shlex.split(flags)
    except ValueError as error:
        raise StartupError(f"--flags-for {model}: {error}") from error
    if not words:
        raise StartupError(f'--flags-for {model}: no flag follows; write {model}="--flag value"')
    return words


def _parse(words: list[str], model: str, without: set[str], *, has_engine: bool) -> dict[str, Any]:
    """The values of just those flags that are given, read as the command itself would read them."""
    values: dict[str, Any] = {}

    def collect(computing: EngineSettings, front: PreprocessSettings) -> None:
        values.update(vars(computing) | vars(front))

    app = Typer(add_completion=False)
    app.command(add_help_option=False)(with_flags(collect))
    command = get_command(app)
    try:
        context = command.make_context("--flags-for", words)
    except Exception as error:
        problem = error.format_message() if hasattr(error, "format_message") else error
        raise StartupError(f"--flags-for {model}: {problem}") from error
    command.invoke(context)
    given = [name for name in values if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"]
    of_the_front = {field.name for field in fields(PreprocessSettings)}
    for name in given:
        if name in without or re.fullmatch(_OF_THE_WHOLE_FRONT, name) or not (has_engine or name in of_the_front):
            raise StartupError(f"--flags-for {model}: --{name.replace('_', '-')} cannot be set for one model here")
    return {name: values[name] for name in given}
