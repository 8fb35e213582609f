"""Shows each quantized module of a checkpoint as one tensor, NAME.weight."""

import dataclasses
import hashlib
import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from engine_service.kernels.quantized import Matrix, dense
from engine_service.weights.schemes.scheme import Module, Scheme
from engine_service.weights.schemes.settings import SchemeError
from engine_service.weights.source import WeightSource

# What activations and the cache would be rounded with.
_NOT_APPLIED = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)")


class SchemeSource(WeightSource):
    def __init__(self, files: WeightSource, scheme: Scheme) -> None:
        """Checks every module now, so that a fault in the last one does not wait for the others to load."""
        self._files, self.stored_bytes, self.places = files, files.stored_bytes, {}
        self._scheme, self._layouts = scheme, {}
        for name, place in files.places.items():
            module, _, part = name.rpartition(self._scheme.separator)
            if part in scheme.parts:
                name = module + scheme.weight_suffix
                self._layouts[name] = scheme.layout_of(module)
            if not _NOT_APPLIED.fullmatch(part):
                self.places[name] = place
        for name in self.places:
            self._check(name)
        self._check_all_are_read(scheme.parts)
        self.is_quantized = bool(self._layouts)
        if scheme.rounds_weights and not self.is_quantized:
            raise SchemeError("its configuration says that it is stored quantized, but none of its weights are")

    def read(self, name: str) -> Matrix:
        if name not in self._layouts:
            return self._files.read(name)
        return self._layouts[name].read(self._module(name))

    def digest(self) -> str:
        """The same bytes are other weights in another layout."""
        return hashlib.sha256(repr((self._files.digest(), sorted(self._layouts.items()))).encode()).hexdigest()[:32]

    def _names_in(self, file: Path) -> list[str]:
        return self._files._names_in(file)

    def _read(self, file: Path, name: str) -> Tensor:
        return self._files._read(file, name)

    def _module(self, name: str) -> Module:
        name, files = name.removesuffix(self._scheme.weight_suffix), self._files
        return Module(name, files.places, lambda part: dense(files.read(part)), self._scheme.separator)

    def _mapped(self, name: str) -> Tensor:
        """Unlike `read`, it does not go through the tensor's pages."""
        return self._read(*self._files.places[name])

    def _check_all_are_read(self, parts: Collection[str]) -> None:
        """A further scale or offset would change what a module computes."""
        for name in self._files.places:
            module, _, part = name.rpartition(self._scheme.separator)
            is_known = part in (*parts, "weight", "bias") or _NOT_APPLIED.fullmatch(part)
            if module + self._scheme.weight_suffix in self._layouts and not is_known:
                raise SchemeError(f"{name} is no part of its scheme, so Tandem cannot tell what it does")

    def _check(self, name: str) -> None:
        if name in self._layouts:
            self._layouts[name].read(dataclasses.replace(self._module(name), read=self._mapped))
            return
        dtype = self._mapped(name).dtype
        # Masks and positions may be stored as other integers.
        is_float8 = dtype.is_floating_point and dtype.itemsize == 1
        if is_float8 or dtype == torch.int8 or (name.endswith(".weight") and not dtype.is_floating_point):
            raise SchemeError(f"{name} is stored as {dtype}, but has no scales that its scheme would read")
