"""Works out what an adapter's tensors do to each module of its base, as peft would apply them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine_service.adapters.files import AdapterFiles
from engine_service.adapters.settings import LoraSettings, Unservable
from engine_service.adapters.sites import Sites, plain_name
from engine_service.kernels.operands import Site, SiteKind
from engine_service.kernels.quantized import Matrix, dense, row_runs
from engine_service.kernels.terms import MOST_RANK
from engine_service.weights.source import WeightSource

# What follows a module's name in the name of a tensor, and the part that such a tensor plays.
_ROLES = {
    **dict.fromkeys(("lora_A.weight", "lora_embedding_A"), "down"),
    **dict.fromkeys(("lora_B.weight", "lora_embedding_B"), "up"),
    "lora_B.bias": "up_bias",
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    **{f"{wrapper}{role}": role for wrapper in ("", "base_layer.", "modules_to_save.") for role in ("weight", "bias")},
    # What a module was before it was copied to be trained.
    **dict.fromkeys(("original_module.weight", "original_module.bias"), "original"),
}
_PEFT_NAMES = {"down": "lora_A", "up": "lora_B", "up_bias": "lora_B.bias", "magnitude": "lora_magnitude_vector"}
_TENSOR_NAME = re.compile(rf"(.*?)\.({'|'.join(map(re.escape, _ROLES))})")
# Where a checkpoint keeps a table that is tied to others, and so is not stored under its own name.
_TIED_TABLES = ("embed_tokens", "shared", "decoder.embed_tokens", "encoder.embed_tokens")
_MATRIX_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Change(NamedTuple):
    """A `Term` for a whole module, with matrices as [outputs, inputs]. A norm's is its new weight and bias."""

    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    shift: Tensor | None = None


@dataclass
class _Module:
    """An adapter's tensors for one module, by their roles."""

    # As peft has it, which is what the patterns of ranks and alphas are for.
    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def take(self, role: str, *shape: int) -> Tensor | None:
        tensor = self.tensors.get(role)
        if tensor is not None and tensor.shape != shape:
            raise Unservable(
                f"the {_PEFT_NAMES.get(role, role)} of {self.name} is {list(tensor.shape)}, and this model with the "
                f"adapter's settings needs {list(shape)}. Was it made for another base, or for a vocabulary of "
                "another size?"
            )
        return tensor


class ChangeReader:
    """Reads the base's files again where an adapter needs them: for DoRA, and to see what differs from them."""

    def __init__(self, source: WeightSource, sites: Sites) -> None:
        self._source, self._sites = source, {module: own[0] for module, own in sites.by_module.items()}
        self._stored_names = {plain_name(name): name for name in source.places}

    def read(self, files: AdapterFiles) -> dict[str, Change]:
        """By the modules' plain names."""
        modules = self._sort(files.tensors)
        if not any("down" in module.tensors for module in modules.values()):
            raise Unservable("it has no lora_A or lora_embedding_A tensor")
        self._spread_to_tied(modules, files.settings)
        changes = {}
        for name, module in modules.items():
            self._drop_unchanged(name, module)
            if not module.tensors:
                continue
            if (site := self._sites.get(name)) is None:
                raise Unservable(f"it changes {module.name}, which this model lacks or which cannot be adapted here")
            if site.kind is SiteKind.NORM:
                changes[name] = self._of_norm(site, module)
            else:
                _check_agreement(site, module, files.settings)
                changes[name] = self._of_projection(site, module, files.settings)
        return changes

    def _sort(self, tensors: dict[str, Tensor]) -> dict[str, _Module]:
        modules: dict[str, _Module] = {}
        for stored_name, tensor in sorted(tensors.items()):
            name = stored_name.removeprefix("base_model.model.")
            if (parts := _TENSOR_NAME.fullmatch(name)) is None:
                if self._is_as_stored(plain_name(name), tensor):
                    continue
                raise Unservable(f"it has a tensor {name}, which is not served")
            if not tensor.is_floating_point() or not tensor.float().isfinite().all():
                raise Unservable(f"its tensor {name} holds something other than finite floats")
            if (role := _ROLES[parts[2]]) != "original":
                module = modules.setdefault(plain_name(parts[1]), _Module(parts[1]))
                module.tensors[role] = tensor if tensor.dtype in _MATRIX_TYPES else tensor.float()
        return modules

    def _spread_to_tied(self, modules: dict[str, _Module], settings: LoraSettings) -> None:
        """peft loads a saved table into the base itself, so it changes for every module that is tied to it."""
        tables = [name for name, site in self._sites.items() if site.kind in (SiteKind.EMBEDDING, SiteKind.HEAD)]
        for name in [
            name for name in (*tables, "shared") if name in modules and not settings.saves(modules[name].name)
        ]:
            if (weight := modules[name].tensors.get("weight")) is None:
                continue
            for other in (other for other in tables if self._weight_name(other) == self._weight_name(name)):
                modules.setdefault(other, _Module(other)).tensors.setdefault("weight", weight)
            if name == "shared":
                del modules[name].tensors["weight"]

    def _drop_unchanged(self, name: str, module: _Module) -> None:
        """peft saves much that training left alone, such as the adapters of a tower that saw no picture."""
        tensors = module.tensors
        for role, stored_name in (("weight", self._weight_name(name)), ("bias", f"{name}.bias")):
            if role in tensors and self._is_as_stored(stored_name, tensors[role]):
                del tensors[role]
        is_idle = tensors.keys() == {"down", "up"} and not (tensors["down"].any() and tensors["up"].any())
        if is_idle and name not in self._sites:
            tensors.clear()

    def _of_norm(self, site: Site, module: _Module) -> Change:
        if module.tensors.keys() - {"weight", "bias"}:
            raise Unservable(f"it has low-rank tensors for {module.name}, which is a norm")
        weight, bias = (module.take(role, site.shape[0]) for role in ("weight", "bias"))
        return Change(gain=None if weight is None else weight.float(), shift=None if bias is None else bias.float())

    def _of_projection(self, site: Site, module: _Module, settings: LoraSettings) -> Change:
        (outputs, inputs), rank, scale = site.shape, settings.rank_of(module.name), settings.scale_of(module.name)
        down, up = module.take("down", rank, inputs), module.take("up", outputs, rank)
        magnitude, up_bias = module.take("magnitude", outputs), module.take("up_bias", outputs)
        weight = module.take("weight", *(site.shape[::-1] if site.is_transposed else site.shape))
        weight = weight.T if weight is not None and site.is_transposed else weight
        gain = None
        if down is None or up is None:
            if module.tensors.keys() - {"weight", "bias"}:
                raise Unservable(f"it lacks lora_A or lora_B for {module.name}")
        elif rank > MOST_RANK:
            raise Unservable(f"the rank of {module.name} is {rank}, and at most {MOST_RANK} is served")
        elif weight is not None:
            weight = weight.float() + scale * up.float() @ down.float()
            weight = weight if magnitude is None else weight * (magnitude / weight.norm(dim=1))[:, None]
        elif magnitude is not None:
            gain = magnitude.float() / _lengths(self._base_weight(site), down, up, scale)

        shift = torch.zeros(outputs) if up_bias is None else scale * up_bias.float()
        if (bias := module.take("bias", outputs)) is not None:
            if (old := self._stored(f"{plain_name(site.module)}.bias")) is None:
                raise Unservable(f"it has a bias for {module.name}, which has none in this model")
            shift += bias.float() - dense(old).float()
        # The result that a term is given has the base's bias in it, which neither a gain nor a new weight may touch.
        if site.bias is not None and (weight is not None or gain is not None):
            shift += site.bias if gain is None else site.bias * (1 - gain)
        own_shift = shift if shift.any() else None
        return Change(down, up, scale, gain, own_shift) if weight is None else Change(weight, shift=own_shift)

    def _base_weight(self, site: Site) -> Matrix:
        """As [outputs, inputs]."""
        weight = self._stored(self._weight_name(plain_name(site.module)))
        assert weight is not None
        if site.kind is SiteKind.EMBEDDING or (site.is_transposed and isinstance(weight, Tensor)):
            return dense(weight).T
        return weight

    def _weight_name(self, module: str) -> str:
        site = self._sites.get(module)
        may_be_tied = module == "shared" or (site is not None and site.kind in (SiteKind.EMBEDDING, SiteKind.HEAD))
        names = [f"{each}.weight" for each in (module, *(_TIED_TABLES if may_be_tied else ()))]
        return next((name for name in names if name in self._stored_names), names[0])

    def _stored(self, name: str) -> Matrix | None:
        return self._source.read(self._stored_names[name]) if name in self._stored_names else None

    def _is_as_stored(self, name: str, tensor: Tensor) -> bool:
        stored = self._stored(name)
        return isinstance(stored, Tensor) and torch.equal(stored, tensor)


def _check_agreement(site: Site, module: _Module, settings: LoraSettings) -> None:
    """peft passes over tensors that the settings have no use for, so with those it would give other answers."""
    if "down" not in module.tensors:
        return
    may_be_tied = settings.ensure_weight_tying and site.kind in (SiteKind.EMBEDDING, SiteKind.HEAD)
    if not may_be_tied and (setting := settings.setting_against(module.name)):
        raise Unservable(f"it has lora_A for {module.name}, which its {setting} leaves out")
    for setting, role in (("use_dora", "magnitude"), ("lora_bias", "up_bias")):
        if (is_on := bool(getattr(settings, setting))) != (role in module.tensors):
            state, has = ("on", "lacks") if is_on else ("off", "has")
            raise Unservable(f"its {setting} is {state}, but it {has} {_PEFT_NAMES[role]} for {module.name}")


def _lengths(weight: Matrix, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Of each output's weights once the adapter is added, which DoRA divides by."""
    down, up = down.float(), up.float()
    runs = row_runs(*weight.shape)
    return torch.cat([(dense(weight[rows]).float() + scale * up[rows] @ down).norm(dim=1) for rows in runs])
