"""Where this process stands among the ranks of a split model, if torchrun started it."""

import os
from typing import NamedTuple

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings


class Placement(NamedTuple):
    rank: int
    # Among the ranks of this machine.
    local_rank: int
    local_ranks: int


def torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def torchrun_placement(settings: EngineSettings) -> Placement | None:
    """An unsplit engine has none: it may have inherited the variables from a training job that it serves."""
    if settings.tensor_parallel == 1 or (started := torchrun_ranks()) is None:
        return None
    if started != settings.tensor_parallel:
        raise StartupError(f"--tensor-parallel is {settings.tensor_parallel}, but torchrun started {started} ranks")
    return Placement(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


def local_ranks(settings: EngineSettings) -> int:
    """How many ranks share this machine's cores and GPUs."""
    placement = torchrun_placement(settings)
    return placement.local_ranks if placement else settings.tensor_parallel
