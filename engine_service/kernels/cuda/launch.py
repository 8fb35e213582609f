"""What every launch depends on besides its operands, and how programs that share a sum find the last of them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START

_HOPPER_SHARED_BYTES = 227 * 1024
# No GPU before Ampere has as much, and every later one does.
_AMPERE_SHARED_BYTES = 99 * 1024
# No launch may have more sums that are split among programs.
MOST_SPLIT_SUMS = 2**16


@dataclass(frozen=True)
class Launch:
    # Whether a row's sums must run in one order, whatever rows are beside it.
    deterministic: bool
    # The shared memory that a program may have.
    shared_bytes: int
    # int32, for `arrives_last`. Launches follow one another, and each leaves it zero.
    arrivals: Tensor

    @staticmethod
    def on(device: torch.device, *, deterministic: bool, shared_bytes: int | None = None) -> "Launch":
        if device.type == "cuda" and shared_bytes is None:
            # The limit by which Triton refuses a launch.
            properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
            shared_bytes = properties["max_shared_mem"]
        arrivals = torch.zeros(MOST_SPLIT_SUMS, dtype=torch.int32, device=device)
        return Launch(deterministic, shared_bytes or _HOPPER_SHARED_BYTES, arrivals)

    def operand_bytes(self, itemsize: int) -> int:
        """Of an entry of `tl.dot`. Before Ampere, Triton uses no matrix units, and widens it to float32."""
        return itemsize if self.shared_bytes >= _AMPERE_SHARED_BYTES else 4

    def stages(self, stage_bytes: int, most: int, other_bytes: int = 0) -> int:
        """How many rounds of a loop's loads can be in shared memory at once."""
        return max(min((self.shared_bytes - other_bytes) // stage_bytes, most), 1)

    @property
    def options(self) -> dict[str, bool]:
        """For a kernel that is compiled for several tiles, in each of which the compiler might fuse other products."""
        return EARLY_START | {"enable_fp_fusion": not self.deterministic}


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of `programs` programs, which can then read what they all stored before, if it loads with ".cg".

    That saves a kernel to add up their parts. Which of them it is has no bearing on the order of the sum.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, is_last)
    return is_last
