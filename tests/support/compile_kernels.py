"""Compiles the Triton kernels for a GPU in place of launching them, which needs none. Prints a JSON line for each.

TRITON_INTERPRET=0 python -m tests.support.compile_kernels 90 sample
"""

import argparse
import dataclasses
import json
import re
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.recurrence import Rule
from tests.support.adapter_cases import TERM_CASES, run_terms
from tests.support.expert_cases import ROUTINGS, STORAGES, run_experts, run_route
from tests.support.kernel_cases import ATTENTION_CASES, run_attention, run_linear, run_normalize
from tests.support.quantized_cases import FORMS, random_quantized
from tests.support.recurrence_cases import RECURRENCE_CASES, run_recurrence, scan_case

# The most that a program may have, by compute capability. From CUDA's programming guide.
SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}

_NORMED = {"rotates": True, "norms": True}
ATTENTIONS = {
    "llama 1b": {"heads": 32, "kv_heads": 8, "head_dim": 64, "rotates": True},
    "qwen3": {"heads": 32, "kv_heads": 8, "head_dim": 128, **_NORMED},
    "gemma3": {"heads": 4, "kv_heads": 1, "head_dim": 256, "window": 512, "spans": [(1, 2)], **_NORMED},
    "gemma4": ATTENTION_CASES["wide and shared"] | {"heads": 8, "rotates": 128, "axes": True, "sinks": True},
    "deepseek": ATTENTION_CASES["latent"] | {"heads": 128, "head_dim": 576, "latent_dim": 512, "rotates": 64},
    "t5": {"heads": 6, "kv_heads": 6, "head_dim": 64, "biased": True},
    "int8 cache": {"heads": 8, "kv_heads": 4, "head_dim": 256, "soft_cap": 50.0, "quantized": True, "rotates": True},
}
_RECURRENCES = [
    RECURRENCE_CASES["convolution of some channels"],
    lambda device: scan_case(device, Rule.DELTA, 2, 1, 128, 128),
    lambda device: scan_case(device, Rule.MAMBA, 2, 1, 128, 80),
]
# Between them they take every branch of the unpacking, and have the narrowest codes and the widest.
_FORMS = ("Q2_K", "Q5_K", "IQ4_NL", "float8", "asymmetric 4", "asymmetric 8")


def attention(kernels, name, row_counts=(1, 3, 300)):
    for rows in row_counts:
        run_attention(kernels, [rows], [[rows]], **ATTENTIONS[name])


def product(kernels, form, *, gated, row_counts=(1, 5, 64, 200, 300), inputs=4096, shuffled=False):
    """As wide as the MLP of an 8B model. Nothing runs, so the weight need not have all of its rows."""
    weight = torch.zeros(16, inputs) if form is None else random_quantized(FORMS[form], 16, inputs, shuffled=shuffled)
    layer = kernels.pack(weight, None, Activation.SILU if gated else Activation.NONE, gated)
    kernels.embed(layer, torch.zeros(1, dtype=torch.int32))
    layer = dataclasses.replace(layer, out_features=14336 if gated else 4096)
    for rows in row_counts:
        # The others are left to cuBLAS.
        if form is not None or rows == 1 or kernels.batch_invariant:
            x, residual = (torch.zeros(rows, width, dtype=kernels.dtype) for width in (inputs, 4096))
            kernels.linear(x, layer, *((Norm(torch.ones(inputs), 1e-5), None) if gated else (None, residual)))


def experts(kernels, storage, row_counts=(1, 5, 400)):
    for rows in row_counts:
        run_experts(kernels, slice(rows), "clamped", storage, width=512, size=256)


def small_kernels(kernels):
    for case in _RECURRENCES:
        run_recurrence(kernels, case, [2], [[2]])
    kernels.multiply(*torch.zeros(2, 3, 640, dtype=kernels.dtype), Activation.SIGMOID)
    run_normalize(kernels, slice(2), 640, "rms")
    for rows in (1, 2):
        run_linear(kernels, slice(rows), activation=Activation.GELU, norm="layer", bias=True)
    run_route(kernels, 1, "grouped")
    for case in TERM_CASES:
        run_terms(kernels, case, [1, 0])
    kernels.selector.warm_up(torch.zeros(1, 151936))


def sample(make, half):
    """Every kernel once."""
    usual, fixed = make(half), make(half, deterministic=True)
    yield "attention", partial(attention, usual, "qwen3", [1])
    yield "fixed attention", partial(run_attention, fixed, [3], [[3]], **ATTENTION_CASES["latent"])
    yield "product", partial(product, usual, "Q5_K", gated=True, row_counts=[5], inputs=256, shuffled=True)
    yield "fixed product", partial(product, fixed, None, gated=False, row_counts=[1])
    yield "experts", partial(experts, usual, "bfloat16", [1, 5])
    yield "small kernels", partial(small_kernels, usual)


def widest(make, half):
    """What comes nearest to a small GPU's shared memory."""
    for dtype in (half, torch.float32):
        name = "deepseek" if dtype == half else "gemma4"
        yield f"gemma3, {dtype}", partial(attention, make(dtype), "gemma3", [300])
        yield f"{name}, {dtype}", partial(attention, make(dtype), name, [3])


def everything(make, half):
    for dtype in (half, torch.float32):
        for deterministic in (False, True):
            kernels, label = make(dtype, deterministic=deterministic), f"{dtype}{', fixed' * deterministic}"
            for name in ATTENTIONS:
                yield f"{name}, {label}", partial(attention, kernels, name)
            for form, gated in [(None, True), (None, False), ("asymmetric 4", True), ("asymmetric 8", False)]:
                yield f"{form or 'floats'}, {label}", partial(product, kernels, form, gated=gated)
            for storage in ("bfloat16", "act-order"):
                yield f"experts in {storage}, {label}", partial(experts, kernels, storage)
        yield f"small kernels, {dtype}", partial(small_kernels, make(dtype))
    for form in _FORMS:
        yield form, partial(product, make(half), form, gated=True, row_counts=[1, 64, 300], shuffled=True)


def forms(make, half):
    """Every way in which weights are stored, and experts are chosen."""
    for form in FORMS:
        yield form, partial(product, make(half), form, gated=True, row_counts=[1, 5, 64, 300], shuffled=True)
    for storage in STORAGES:
        yield f"experts in {storage}", partial(experts, make(half), storage)
    for routing in ROUTINGS:
        yield routing, partial(run_route, make(half), 1, routing)


SETS = {each.__name__: each for each in (sample, widest, everything, forms)}


def kernels_for(capability):
    """The backend picks its launch options when it is imported, by what it hears of the GPU."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    gpu = {"is_available": lambda: True, "get_device_capability": lambda: divmod(capability, 10)}
    with mock.patch.multiple(torch.cuda, **gpu):
        from engine_service.kernels.cuda.kernels import CudaKernels
    return partial(CudaKernels, device="cpu", shared_bytes=SHARED_KILOBYTES[capability] * 1024)


def registers(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return dict(
        zip(("registers", "spilled"), map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_KILOBYTES)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--only", default="", help="A regular expression for the names of cases.")
    arguments = parser.parse_args()
    make, launch, seen = kernels_for(arguments.capability), triton.JITFunction.run, set()

    def compile_only(self, *values, **keywords):
        kernel = launch(self, *values, **keywords | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            facts = {"shared": kernel.metadata.shared, "starts_early": kernel.metadata.launch_pdl}
            facts |= {"waits": "griddepcontrol.wait" in kernel.asm["ptx"], **registers(kernel)}
            print(json.dumps({"kernel": kernel.name, "case": name, **facts}), flush=True)

    triton.JITFunction.run = compile_only
    for name, run in SETS[arguments.set](make, torch.bfloat16 if arguments.capability >= 80 else torch.float16):
        if re.search(arguments.only, name):
            run()


if __name__ == "__main__":
    main()
