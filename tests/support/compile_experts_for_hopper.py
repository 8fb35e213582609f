"""As compile_for_hopper.py, for the kernels of mixtures."""

import torch

from engine_service.kernels.cuda.kernels import CudaKernels
from tests.support import compile_for_hopper
from tests.support.expert_cases import ROUTINGS, STORAGES, run_experts, run_route

if __name__ == "__main__":
    # From here on, a launch only compiles.
    compile_for_hopper.main([])
    kernels = CudaKernels(torch.bfloat16, device="cpu")
    for routing in ROUTINGS:
        run_route(kernels, 1, routing)
    for storage in STORAGES:
        for rows in (1, 5, 400):
            run_experts(kernels, slice(rows), "clamped", storage, width=2048, size=768)
    run_experts(kernels, slice(5), "plain")
