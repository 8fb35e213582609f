"""Maps the names that callers put in `model` to the models of this front."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc

from preprocess_service.engines.fleet import Engines
from preprocess_service.pipeline import Pipeline
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller
from tandem.v1.generation_pb2 import GetModelInfoResponse


@dataclass(frozen=True)
class ServedModel:
    """One set of weights, with its tokenizer and its engines. It says which names are its own each time it is asked,
    as its engines gain and lose adapters while they run."""

    # As the command line gave it.
    source: str
    aliases: Sequence[str]
    pipeline: Pipeline
    engines: Engines

    def __post_init__(self) -> None:
        self.pipeline.own_names |= self.given_names

    @property
    def given_names(self) -> set[str]:
        return {self.source, *self.aliases}

    def listed_names(self, taken: set[str]) -> list[str]:
        """Its own come first. What its engines report is left out if another model has `taken` it."""
        reported = self._engines_name()
        own = self.aliases or [reported if reported and reported not in taken else self.source]
        adapters = filter(self.pipeline.adapter_of, self.pipeline.adapters())
        return [*own, *(name for name in adapters if name not in taken)]

    def is_available(self) -> bool:
        return self._engines_name() is not None

    def _engines_name(self) -> str | None:
        with suppress(RequestError):
            return self.pipeline.model_info().model
        return None


class Catalog:
    """A front calls `identify`, and then `find`. An empty name stands for the first model."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self._first = models[0].pipeline
        self.server = self._first.server

    def identify(self, authorization: str | None, traceparent: str | None = None) -> Caller:
        """Keys belong to the server, so they are checked before a model is chosen."""
        return self._first.identify(authorization, traceparent)

    def places_for_batch(self, size: int, shared_bytes: int = 0) -> int:
        """So do the limits on load: a batch may name several models."""
        return self._first.places_for_batch(size, shared_bytes)

    def find(self, name: str) -> Pipeline:
        """Raises NOT_FOUND, and counts that as a request's result."""
        try:
            return self._model(name).pipeline
        except RequestError as error:
            self.server.observer.results[error.code] += 1
            raise

    def names(self) -> list[str]:
        """Of the models that can answer now. Raises UNAVAILABLE if none can."""
        names = [name for model in self._models if model.is_available() for name in self._listed(model)]
        return names or [self._first.model_info().model]

    def info(self, name: str) -> GetModelInfoResponse:
        """A copy, whose `model` is what an answer to that name should state. Raises NOT_FOUND or UNAVAILABLE."""
        model, info = self._model(name), GetModelInfoResponse()
        info.CopyFrom(model.pipeline.model_info())
        info.adapters[:] = model.pipeline.adapters()
        listed = self._listed(model)
        info.model = name if name in listed else listed[0]
        return info

    def _listed(self, model: ServedModel) -> list[str]:
        others = (each for each in self._models if each is not model)
        return model.listed_names({name for each in others for name in each.given_names | each.engines.known_names()})

    def _model(self, name: str) -> ServedModel:
        if not name:
            return self._models[0]
        # A name on this command line comes before one that some engine gives itself.
        found = [model for model in self._models if name in model.given_names]
        found = found or [model for model in self._models if name in model.engines.known_names()]
        if len(found) == 1:
            return found[0]
        if found:
            problem = f"{name!r} is a name in both {found[0].source} and {found[1].source}; one must be renamed"
            raise FieldError("model", problem, grpc.StatusCode.FAILED_PRECONDITION)
        served = ", ".join(map(repr, self.names()))
        raise FieldError("model", f"got {name[:200]!r}; this server has {served}", grpc.StatusCode.NOT_FOUND)
