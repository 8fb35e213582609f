"""Sets up an engine's adapters from its settings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from engine_service.adapters.changes import Change, ChangeReader
from engine_service.adapters.files import read_files
from engine_service.adapters.placing import place
from engine_service.adapters.settings import Unservable
from engine_service.adapters.sites import Sites, find_sites, plain_name
from engine_service.adapters.store import FOLDER_SLOTS, AdapterFolder, AdapterStore, Prepared
from engine_service.adapters.tasks import check_task
from engine_service.cache.prompt import Adapter
from engine_service.kernels.interface import Kernels
from engine_service.kernels.terms import TermTable
from engine_service.models.base import Model
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint, find_adapter
from tandem.errors import StartupError, first_line
from tandem.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

_DEFAULT_MEGABYTES = 1024
# Gives the other ranks a slot's changes, and waits until they have them.
Share = Callable[[int, dict[str, Change]], None]


def slot_count(checkpoint: Checkpoint, settings: EngineSettings) -> int:
    """Besides that of the bare model. Zero for an engine with no adapters."""
    return bool(checkpoint.adapter) + len(settings.adapter or ()) + (FOLDER_SLOTS if settings.adapter_dir else 0)


def folder_bytes(settings: EngineSettings) -> int:
    """What the adapters of --adapter-dir may come to take."""
    return (settings.adapter_megabytes or _DEFAULT_MEGABYTES) * 2**20 if settings.adapter_dir else 0


def find_fixed(checkpoint: Checkpoint, settings: EngineSettings) -> dict[str, Checkpoint]:
    """Checks the flags and fetches the files, which is best done before the model takes its time to load."""
    if settings.adapter_dir is None and settings.adapter_megabytes is not None:
        raise StartupError("--adapter-megabytes needs --adapter-dir")
    if settings.adapter_dir is not None and not Path(settings.adapter_dir).expanduser().is_dir():
        raise StartupError(f"--adapter-dir: {settings.adapter_dir} is not a folder")
    found = {"": checkpoint.adapter} if checkpoint.adapter else {}
    for flag in settings.adapter or ():
        name, _, place = flag.partition("=")
        if not name or not place or not name.isprintable():
            raise StartupError(f"--adapter: got {flag!r}; must be NAME=FOLDER or NAME=REPOSITORY")
        if name in found or name == checkpoint.name:
            raise StartupError(f"--adapter: the name {name!r} is taken")
        try:
            found[name] = find_adapter(place, weights=True)
        except StartupError as error:
            raise StartupError(f"--adapter {name}: {error}") from error
    return found


@dataclass
class _Loader:
    base: Checkpoint
    reader: ChangeReader
    sites: Sites
    kernels: Kernels
    share: Share | None
    table: TermTable | None = None

    @torch.inference_mode()
    def prepare(self, adapter: Checkpoint) -> Prepared:
        files = read_files(adapter)
        check_task(adapter, files.settings, self.base)
        changes = self.reader.read(files)
        if adapter.has_other_chat_template(self.base):
            logger.warning(
                "The chat template of %s is not used. For that, it must be MODEL and have a tokenizer", adapter.name
            )
        return Prepared(files.digest, changes, place(changes, self.sites, self.kernels))

    @torch.inference_mode()
    def fill(self, slot: int, prepared: Prepared | None) -> None:
        assert self.table is not None
        if self.share:
            self.share(slot, prepared.changes if prepared else {})
        try:
            self.table.fill(slot, prepared.terms if prepared else {})
        except torch.OutOfMemoryError as error:
            raise Unservable(f"there is too little memory for it: {first_line(error)}") from error


def open_adapters(
    fixed: dict[str, Checkpoint],
    checkpoint: Checkpoint,
    source: WeightSource,
    model: Model,
    kernels: Kernels,
    settings: EngineSettings,
    share: Share | None,
) -> tuple[AdapterStore, TermTable | None]:
    if not (slots := slot_count(checkpoint, settings)):
        return AdapterStore(), None
    try:
        sites = find_sites(model)
    except NotImplementedError:
        kind = checkpoint.text_config.model_type
        raise StartupError(
            f"{checkpoint.name} cannot take adapters, as {kind} is no built-in family. "
            "Merge one into the model with peft's merge_and_unload(), and save the result in a new folder"
        ) from None
    loader, adapters, prepared = _Loader(checkpoint, ChangeReader(source, sites), sites, kernels, share), {}, {}
    try:
        for name, adapter in fixed.items():
            prepared[name] = loader.prepare(adapter)
        # An operand that no adapter will ever change stays fused with its norm and its activation.
        changed = {module for each in prepared.values() for module in each.changes}
        operands = [
            own for own in sites.operands if settings.adapter_dir or changed & {plain_name(site.module) for site in own}
        ]
        loader.table = TermTable(operands, sites.bare, 1 + slots, kernels.device)
        for slot, (name, each) in enumerate(prepared.items(), 1):
            loader.fill(slot, each)
            adapters[name] = Adapter(slot, each.digest)
    except Unservable as error:
        raise StartupError(f"The adapter {fixed[name].name} cannot be served: {error}") from error
    folder = None
    if settings.adapter_dir:
        folder = AdapterFolder(Path(settings.adapter_dir).expanduser(), loader, 1 + len(fixed), folder_bytes(settings))
    return AdapterStore(adapters, folder), loader.table
