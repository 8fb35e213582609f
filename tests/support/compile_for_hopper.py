"""Compiles the Triton kernels for sm_90 in place of launching them, which needs no GPU. Prints the name of each."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_service.kernels.cuda.kernels import CudaKernels
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.recurrence import Rule
from tests.support.kernel_cases import ATTENTION_CASES, run_attention, run_linear, run_normalize
from tests.support.quantized_cases import FORMS, random_quantized
from tests.support.recurrence_cases import RECURRENCE_CASES, run_recurrence, scan_case

_SHARED_MEMORY_BYTES = 227 * 1024
# That of DeepSeek-V3.
_LATENT_SHAPE = {"heads": 128, "head_dim": 576, "latent_dim": 512, "rotates": 64}
_RECURRENCES = [
    RECURRENCE_CASES["convolution of some channels"],
    lambda device: scan_case(device, Rule.DELTA, 2, 1, 128, 128),
    lambda device: scan_case(device, Rule.MAMBA, 2, 1, 128, 80),
]


def run_quantized(kernels, form, *, inputs, row_counts):
    layer = kernels.pack(random_quantized(FORMS[form], 16, inputs, shuffled=True), None, Activation.SILU, gated=True)
    kernels.embed(layer, torch.zeros(1, dtype=torch.int32))
    for rows in row_counts:
        kernels.linear(torch.zeros(rows, inputs, dtype=kernels.dtype), layer, Norm(torch.ones(inputs), 1e-5))


def main(forms):
    """Any quantized `forms` are compiled for every size of tile. A few that take all branches always are, for one."""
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
    wide = ATTENTION_CASES["wide and shared"] | {"heads": 8, "rotates": 128, "axes": True, "sinks": True}
    run_attention(half, [300], [[300]], spans=[(1, 256)], **wide)
    run_attention(half, [3], [[3]], **ATTENTION_CASES["latent"] | _LATENT_SHAPE)
    for case in _RECURRENCES:
        run_recurrence(half, case, [2], [[2]])
    half.multiply(*torch.zeros(2, 3, 640, dtype=half.dtype), Activation.SIGMOID)
    run_normalize(half, slice(2), 640, "rms")
    run_linear(half, slice(1), activation=Activation.TANH)
    for kernels in (half, int8):
        for rows in (1, 5):
            run_linear(kernels, slice(rows), activation=Activation.SILU, gated=True, norm="rms")
    for form, rows in (("Q2_K", 5), ("Q5_K", 1), ("IQ4_NL", 5), ("float8", 5)):
        run_quantized(half, form, inputs=256, row_counts=[rows])
    for form in forms:
        run_quantized(half, form, inputs=4096, row_counts=[1, 5, 64, 300])


if __name__ == "__main__":
    main(sys.argv[1:])
