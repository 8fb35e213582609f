"""Code that the operator installed, which a request picks by name."""

import inspect
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import torch
from torch import Tensor

from engine_service.options.options import PluginCall
from engine_service.request.forward import OutOfCapacity, Steps
from engine_service.request.request import LogitsProcessor, Request, StoppingCriterion
from engine_service.request.work import Strategy
from tandem.errors import FieldError, RequestError, StartupError

logger = logging.getLogger(__name__)

_MAX_ARGUMENT_BYTES = 2**20


class ArgumentError(ValueError):
    """A plugin refuses the arguments or options that it was given. The caller gets INVALID_ARGUMENT."""


class Plugins:
    """Each factory is called once a request, with its JSON arguments, and with `request` if it has such a parameter."""

    def __init__(self) -> None:
        self._factories: dict[str, dict[str, Callable[..., Any]]] = {
            "logits_processors": {},
            "stopping_criteria": {},
            "custom_generate": {},
        }
        self._prefix_functions: set[str] = set()

    @property
    def names(self) -> list[str]:
        return sorted({name for factories in self._factories.values() for name in factories})

    def add_logits_processor(self, name: str, factory: Callable[..., LogitsProcessor]) -> None:
        self._add("logits_processors", name, factory)

    def add_prefix_allowed_tokens_fn(
        self, name: str, factory: Callable[..., Callable[[int, Tensor], list[int]]]
    ) -> None:
        """The factory returns a function as generate() takes one. A request names it among its logits processors."""
        self._add("logits_processors", name, factory)
        self._prefix_functions.add(name)

    def add_stopping_criterion(self, name: str, factory: Callable[..., StoppingCriterion]) -> None:
        self._add("stopping_criteria", name, factory)

    def add_strategy(self, name: str, strategy: Callable[..., Steps[None]]) -> None:
        """`strategy` is a generator function with a parameter named `request`."""
        self._add("custom_generate", name, strategy)

    def attach(self, request: Request) -> Strategy | None:
        """Gives the request its processors and criteria, and returns its custom strategy if it names one."""
        options = request.options
        for rank, call in enumerate(options.logits_processors):
            field = f"config.logits_processors[{rank}]"
            made = self._make("logits_processors", field, call, request)
            if call.name in self._prefix_functions:
                request.early_processors.append(_guarded(_allow_only(made), field, call.name))
            else:
                request.processors.append(_guarded(made, field, call.name))
        for rank, call in enumerate(options.stopping_criteria):
            field = f"config.stopping_criteria[{rank}]"
            request.criteria.append(_guarded(self._make("stopping_criteria", field, call, request), field, call.name))
        if (custom := options.custom_generate) is None:
            return None
        # Binds the arguments now, so that wrong ones are refused at once. A generator runs nothing until started.
        self._make("custom_generate", "config.custom_generate", custom, request)

        def strategy(target: Request) -> Steps[None]:
            with _blamed("config.custom_generate", custom.name):
                yield from self._make("custom_generate", "config.custom_generate", custom, target)

        return strategy

    def _add(self, kind: str, name: str, factory: Callable[..., Any]) -> None:
        if self._factories[kind].setdefault(name, factory) is not factory:
            raise StartupError(f"Two plugins are named {name!r}")

    def _make(self, kind: str, field: str, call: PluginCall, request: Request) -> Any:
        factory = self._factories[kind].get(call.name)
        if factory is None:
            installed = ", ".join(sorted(self._factories[kind])) or "none"
            raise FieldError(f"{field}.name", f"got {call.name[:100]!r}; installed for {kind}: {installed}")
        arguments = _parse_arguments(f"{field}.arguments", call.arguments)
        if "request" in inspect.signature(factory).parameters:
            arguments["request"] = request
        with _blamed(field, call.name):
            try:
                return factory(**arguments)
            except (TypeError, ValueError) as error:
                raise ArgumentError(str(error)) from error


def _parse_arguments(field: str, text: str) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    if len(text) > _MAX_ARGUMENT_BYTES:
        raise FieldError(field, f"got {len(text)} characters; the limit is {_MAX_ARGUMENT_BYTES}")
    try:
        arguments = json.loads(text or "{}", parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise FieldError(field, f"must be a JSON object: {error}") from error
    if not isinstance(arguments, dict) or "request" in arguments:
        raise FieldError(field, f"got {text[:100]!r}; must be a JSON object with no key named request")
    return arguments


@contextmanager
def _blamed(field: str, name: str) -> Iterator[None]:
    """Turns whatever a plugin raises, even SystemExit, into the failure of one request."""
    try:
        yield
    except (GeneratorExit, OutOfCapacity, RequestError):
        raise
    except ArgumentError as error:
        raise FieldError(f"{field}.arguments", f"{name}: {error}") from error
    except BaseException as error:
        logger.exception("The plugin %s raised", name)
        raise FieldError(field, f"{name} raised {type(error).__name__}: {error}", grpc.StatusCode.INTERNAL) from error


def _guarded(plugin: Callable[..., Any], field: str, name: str) -> Callable[..., Any]:
    def call(input_ids: Tensor, scores: Tensor | None) -> Any:
        with _blamed(field, name):
            result = plugin(input_ids, scores)
            if scores is not None and getattr(result, "shape", None) != scores.shape:
                raise TypeError(f"a logits processor must return a tensor of shape {tuple(scores.shape)}")
            return result

    return call


def _allow_only(allowed_tokens: Callable[[int, Tensor], list[int]]) -> LogitsProcessor:
    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        mask = torch.full_like(scores, -torch.inf)
        for row, ids in enumerate(input_ids):
            mask[row, allowed_tokens(0, ids)] = 0
        masked = scores + mask
        # As in transformers, the function prevails when other processors forbid all that it allows.
        return torch.where(masked.amax() == -torch.inf, mask, masked)

    return process
