"""Turns the dataclass parameters of a command into flags, and gives every flag a TANDEM_ variable."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from typer import Option
from typer.models import OptionInfo, ParameterInfo


def with_flags(command: Callable[..., None], *, without: Collection[str] = ()) -> Callable[..., None]:
    """Fields named in `without` get no flag, and keep their defaults."""
    groups: dict[str, tuple[type, list[str]]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            hints = get_type_hints(kind, include_extras=True)
            fields = [field for field in dataclasses.fields(kind) if field.name not in without]
            groups[name] = kind, [field.name for field in fields]
            parameters += [_parameter(field.name, hints[field.name], _default(field)) for field in fields]
        else:
            parameters.append(_parameter(name, kind, parameter.default))

    def run(**values: Any) -> None:
        for name, (kind, fields) in groups.items():
            values[name] = kind(**{field: values[field] for field in fields})
        command(**{name: values[name] for name in inspect.signature(command).parameters})

    # A field that two dataclasses share is one flag.
    parameters = list({parameter.name: parameter for parameter in parameters}.values())
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default


def _parameter(name: str, hint: Any, default: Any) -> inspect.Parameter:
    kind, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
    info = copy.copy(next((note for note in notes if isinstance(note, ParameterInfo)), Option()))
    if isinstance(info, OptionInfo) and not info.envvar:
        info.envvar = f"TANDEM_{name.upper()}"
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])
