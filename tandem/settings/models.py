"""Divides one command's flags between its models."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from tandem.errors import StartupError
from tandem.settings.checkpoint import CheckpointSettings
from tandem.settings.preprocess import PreprocessSettings

S = TypeVar("S", bound=CheckpointSettings)

# What these say can be true of one model only.
FOR_THE_FIRST_MODEL = {
    *("revision", "tokenizer", "assistant_model", "adapter", "adapter_dir", "adapter_megabytes"),
    *("chat_template", "tool_call_format", "reasoning_format"),
}


@dataclass
class ModelPlan:
    """One model of a preprocessor."""

    # As the command line gave it.
    source: str
    aliases: list[str]
    # Their `engine` holds this model's engines alone.
    settings: PreprocessSettings

    @property
    def name(self) -> str:
        return self.aliases[0] if self.aliases else self.source


def plan_models(sources: Sequence[str], settings: PreprocessSettings) -> list[ModelPlan]:
    plans = [ModelPlan(source, [], settings_at(place, settings)) for place, source in enumerate(sources)]
    for place, source in enumerate(sources):
        if source in sources[:place]:
            raise StartupError(f"{source} is listed twice; --served-name gives one model several names")
    for text in settings.served_name or ():
        _add_alias(text, plans)
    engines: list[list[str]] = [[] for _ in plans]
    for text in settings.engine or ():
        name, _, address = text.rpartition("=")
        if not name and len(plans) > 1:
            raise StartupError(f"--engine: got {text!r}; with several models, say whose it is, as in MODEL={address}")
        engines[place_of(name, plans, "--engine") if name else 0].append(address)
    for plan, own in zip(plans, engines, strict=True):
        if settings.engine and not own:
            raise StartupError(f"--engine: {plan.source} has none; add --engine {plan.name}=HOST:PORT")
        plan.settings = replace(plan.settings, engine=own)
    return plans


def _add_alias(text: str, plans: Sequence[ModelPlan]) -> None:
    alias, has_model, model = text.partition("=")
    if not alias or alias != alias.strip() or not alias.isprintable():
        raise StartupError(f"--served-name: got {text!r}; a name must be printable, with no space at either end")
    if not has_model and len(plans) > 1:
        raise StartupError(f"--served-name: got {text!r}; with several models, say whose it is, as in {alias}=MODEL")
    owner = plans[place_of(model, plans, "--served-name") if has_model else 0]
    for plan in plans:
        if alias in plan.aliases or (alias == plan.source and plan is not owner):
            raise StartupError(f"--served-name: {alias!r} is a name of {plan.source} already")
    owner.aliases.append(alias)


def settings_at(place: int, settings: S) -> S:
    """The command's settings, for the model in that place of its list."""
    own = {field.name: field.default for field in fields(settings) if field.name in FOR_THE_FIRST_MODEL}
    return replace(settings, **own) if place else settings  # type: ignore[arg-type]


def place_of(name: str, plans: Sequence[ModelPlan], flag: str) -> int:
    """Of the model that has this source or alias."""
    for place, plan in enumerate(plans):
        if name == plan.source or name in plan.aliases:
            return place
    raise StartupError(f"{flag}: {name!r} is not one of the models: {', '.join(plan.source for plan in plans)}")
