"""Sums that several programs share, and the kernels of --deterministic, in which no order follows the batch.

The interpreter shows that the order is fixed as written. Only a GPU can show that the compiler keeps it so.
"""

import numpy as np
import pytest
import torch

from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.expert_cases import run_experts
from tests.support.kernel_cases import ATTENTION_CASES, LINEAR_CASES, relative_error, run_attention, run_linear
from tests.support.quantized_cases import FORMS, random_quantized
from tests.support.recurrence_cases import RECURRENCE_CASES, run_recurrence
from tests.support.triton_kernels import DEVICE, needs_gpu, triton_kernels

paged = pytest.importorskip("engine_service.kernels.cuda.attention")
# The interpreter has no bfloat16.
TYPES = [torch.float32, pytest.param(torch.bfloat16, marks=needs_gpu)]
_NARROW = {"heads": 1, "kv_heads": 1, "head_dim": 16, "rotates": True}


def quick_and_slow(cases, quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(autouse=True)
def products_in_one_order(monkeypatch):
    """As in a GPU's matrix units. The interpreter leaves them to BLAS, whose order follows an entry's place."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.ascontiguousarray(a.T[:, :, None] * b[:, None]).sum(0))


@pytest.fixture
def short_spans(monkeypatch):
    """Three splits of 64 keys, so that a short sequence goes round them."""
    monkeypatch.setattr(paged, "_SPLITS", {4: (3, 64)})
    monkeypatch.setattr(paged, "_FIXED_SPLITS", 3)
    monkeypatch.setattr(paged, "_FIXED_SPAN", 64)


@pytest.mark.usefixtures("short_spans")
@pytest.mark.parametrize("window", [0, 70])
def test_a_sequence_takes_as_many_splits_as_its_length_calls_for(window):
    """Single rows with one split, two, all three, and after going round; with a window, the first is not split 0."""
    values, ends = _NARROW | {"window": window}, [63, 64, 65, 191, 192, 193, 197]
    (actual,) = run_attention(triton_kernels(), [197], [[end] for end in ends], **values)
    (expected,) = run_attention(ReferenceKernels(), [197], [[197]], **values)
    assert max(map(relative_error, actual, expected)) < 3e-6


@pytest.mark.usefixtures("short_spans")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("case", quick_and_slow(["narrow", *ATTENTION_CASES], ["narrow"]))
def test_attention_has_the_same_bits_in_any_chunk_or_batch(dtype, case):
    kernels, values = triton_kernels(dtype, deterministic=True), ATTENTION_CASES.get(case, _NARROW)
    steps = [[200, 5]] if case == "encoder" else [[70, 0], [71, 1], [197, 1], [199, 2], [200, 2]]
    # One program takes the splits of the whole in turn, and a single row has a program for each.
    assert [paged._splits(programs, kernels._launch)[2] for programs in (200, 1)] == [1, 3]
    (whole,) = run_attention(kernels, [200], [[200]], **values)
    assert torch.equal(run_attention(kernels, [200, steps[-1][1]], steps, **values)[0], whole)
    (expected,) = run_attention(ReferenceKernels(), [200], [[200]], **values)
    assert relative_error(whole, expected) < (3e-6 if dtype == torch.float32 else 1e-2)


def test_the_widest_heads_share_a_tile_among_programs_on_the_smallest_gpu():
    values = {"heads": 12, "kv_heads": 1, "head_dim": 512, "rotates": True, "norms": True}
    (actual,), (expected,) = (
        run_attention(each, [4], [[3], [4]], **values)
        for each in (triton_kernels(shared_bytes=64 * 1024), ReferenceKernels())
    )
    assert max(map(relative_error, actual, expected)) < 3e-6


@needs_gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_attention_at_real_widths_and_splits(dtype, deterministic, head_dim):
    values = {"heads": 8, "kv_heads": 2, "head_dim": head_dim, "rotates": True, "norms": True}
    kernels, steps = triton_kernels(dtype, deterministic=deterministic), [[700], [701], [1490], [1499], [1500]]
    (actual,), (expected,) = (run_attention(each, [1500], steps, **values) for each in (kernels, ReferenceKernels()))
    assert max(map(relative_error, actual, expected)) < (1e-5 if dtype == torch.float32 else 3e-2)
    if deterministic:
        assert torch.equal(run_attention(kernels, [1500], [[1500]], **values)[0], actual)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("case", quick_and_slow(LINEAR_CASES, ["gated with bias", "residual"]))
def test_a_product_has_the_same_bits_in_any_batch(dtype, case):
    """It has two segments, which a few rows give to a program each."""
    kernels, values = triton_kernels(dtype, deterministic=True), LINEAR_CASES[case]
    count = 300 if DEVICE == "cuda" else 70
    whole = run_linear(kernels, slice(count), 1100, **values)
    for rows in (slice(7, 8), slice(3, 16), slice(40, count)):
        assert torch.equal(run_linear(kernels, rows, 1100, **values), whole[rows])
    expected = run_linear(ReferenceKernels(), slice(count), 1100, **values)
    assert relative_error(whole, expected) < (2e-6 if dtype == torch.float32 else 1e-2)


@needs_gpu
@pytest.mark.parametrize("form", [None, "asymmetric 4", "Q6_K"])
def test_a_product_of_a_real_size_has_the_same_bits_in_any_batch(form):
    kernels = triton_kernels(torch.bfloat16, deterministic=True)
    weight = torch.randn(2048, 4096) / 64 if form is None else random_quantized(FORMS[form], 2048, 4096)
    layer, norm = kernels.pack(weight, None, Activation.SILU, True), Norm(torch.rand(4096, device=DEVICE), 1e-5)
    x = torch.randn(1000, 4096, device=DEVICE).bfloat16()
    whole = kernels.linear(x, layer, norm)
    for count in (1, 5, 16, 40, 64, 200, 300):
        assert torch.equal(kernels.linear(x[9 : 9 + count], layer, norm), whole[9 : 9 + count])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("storage", quick_and_slow(["bfloat16", "act-order"], ["bfloat16"]))
def test_experts_have_the_same_bits_in_any_batch(dtype, storage):
    kernels = triton_kernels(dtype, deterministic=True)
    whole = run_experts(kernels, slice(400 if DEVICE == "cuda" else 9), "clamped", storage)
    for rows in (slice(7, 8), slice(3, 6)):
        assert torch.equal(run_experts(kernels, rows, "clamped", storage), whole[rows])


@pytest.mark.parametrize("case", quick_and_slow(RECURRENCE_CASES, ["convolution of some channels"]))
def test_recurrent_layers_have_the_same_bits_in_any_steps(case):
    kernels, steps = triton_kernels(deterministic=True), [[1, 2], [3, 2], [20, 3], [18, 3], [21, 3]]
    (alone,) = run_recurrence(kernels, RECURRENCE_CASES[case], [21], [[21]])
    assert torch.equal(run_recurrence(kernels, RECURRENCE_CASES[case], [21, 3], steps)[0], alone)
