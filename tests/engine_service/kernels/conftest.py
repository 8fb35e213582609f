import pytest
import torch

from engine_service.kernels.cpu.build import supported_instruction_sets
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout

_SUPPORTED = supported_instruction_sets()
# The best, and the plainest, which has other vector widths and tiles.
_INSTRUCTION_SETS = list(dict.fromkeys(_SUPPORTED[:1] + _SUPPORTED[-1:]))


def _make(name, precision="exact"):
    if not name.startswith("triton"):
        if precision == "half" and name != "avx512-bf16":
            pytest.skip("needs bfloat16 instructions")
        return CpuKernels(name, 3, {"int8": Layout.INT8, "half": Layout.BFLOAT16_DOT}.get(precision))
    pytest.importorskip("triton")
    from engine_service.kernels.cuda.kernels import CudaKernels

    if not torch.cuda.is_available():
        if precision == "half":
            pytest.skip("needs a GPU")
        return CudaKernels(torch.float32, int8=precision == "int8", device="cpu")
    return CudaKernels(torch.float32 if precision == "exact" else torch.bfloat16, int8=precision == "int8")


@pytest.fixture(params=[*_INSTRUCTION_SETS, "triton"])
def backend(request):
    """Makes kernels of a precision. With no GPU, Triton's run in its interpreter."""
    return lambda precision="exact": _make(request.param, precision)


@pytest.fixture(params=_INSTRUCTION_SETS)
def instruction_set(request):
    return request.param
