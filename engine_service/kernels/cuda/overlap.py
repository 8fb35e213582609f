"""From Hopper on, a kernel can start while the one before it ends, which hides the gaps of a small step."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_SUPPORTED = torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability() >= (9, 0)
_OVERLAPS = tl.constexpr(_SUPPORTED)
# For the launch of each kernel that calls `await_inputs`.
EARLY_START = {"launch_pdl": True} if _SUPPORTED else {}


@triton.jit
def await_inputs() -> None:
    """Before this, a kernel may read only weights, and may write nothing."""
    if _OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
