"""The CUDA backend: on a GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def triton_kernels(dtype=torch.float32, device=DEVICE, **keywords):
    pytest.importorskip("triton")
    # Not before conftest.py has chosen the interpreter.
    from engine_service.kernels.cuda.kernels import CudaKernels

    return CudaKernels(dtype, device=device, **keywords)
