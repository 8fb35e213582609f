"""Compiles the Triton kernels for sm_90 in place of launching them, which needs no GPU. Prints the name of each."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_service.kernels.cuda.kernels import CudaKernels
from engine_service.kernels.interface import Activation
from tests.support.kernel_cases import ATTENTION_CASES, run_attention, run_linear, run_normalize

_SHARED_MEMORY_BYTES = 227 * 1024


def main():
    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_only(self, *arguments, **keywords):
        kernel = launch(self, *arguments, **keywords | {"warmup": True})
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= _SHARED_MEMORY_BYTES
        print(kernel.name)

    triton.JITFunction.run = compile_only
    half, int8 = (CudaKernels(torch.bfloat16, int8=flag, device="cpu") for flag in (False, True))
    run_attention(half, [300], [[299], [300]], heads=32, kv_heads=8, head_dim=128, rotates=True, norms=True)
    run_attention(half, [3], [[3]], quantized=True, biased=True, **ATTENTION_CASES["window and cap"])
    run_attention(half, [3], [[3]], heads=4, kv_heads=1, head_dim=256, window=512, rotates=True, norms=True)
    run_normalize(half, slice(2), 640, "rms")
    run_linear(half, slice(1), activation=Activation.TANH)
    for kernels in (half, int8):
        for rows in (1, 5):
            run_linear(kernels, slice(rows), activation=Activation.SILU, gated=True, norm="rms")


if __name__ == "__main__":
    main()
