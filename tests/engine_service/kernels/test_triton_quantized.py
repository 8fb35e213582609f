"""The Triton kernels on quantized weights: on a GPU if there is one, and else in Triton's interpreter."""

import dataclasses

import pytest
import torch

from engine_service.kernels import quantized
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.kernel_cases import relative_error
from tests.support.quantized_cases import FORMS, random_quantized
from tests.support.triton_kernels import DEVICE, needs_gpu, triton_kernels

pytest.importorskip("triton")
# No multiple of a block, so that the last has padding.
INPUTS = 300
# For each weight, in a file.
STORED_BITS = {"Q8_0": 8.5, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "IQ4_NL": 4.5, "IQ4_XS": 4.25, "float8": 8}
STORED_BITS |= {"Q2_K": 2.625, "Q3_K": 3.4375, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625, "MXFP4": 4.25}


def values(kernels, *shape):
    numbers = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))
    return numbers.bfloat16().to(kernels.device, kernels.dtype)


def fused(kernels, matrix, rows, *, gated=False, centered=False):
    """A product with all that can go with it."""
    outputs, inputs = matrix.shape
    layer = kernels.pack(matrix, values(kernels, outputs), Activation.SILU, gated)
    norm = Norm(values(kernels, inputs).float() + 1, 1e-5, centered=centered)
    residual = values(kernels, rows, layer.out_features)
    return kernels.linear(values(kernels, rows, inputs), layer, norm, residual).float().cpu()


def assert_agrees(kernels, matrix, rows, tolerance=2e-6, **keywords):
    expected = fused(ReferenceKernels(), matrix, rows, **keywords)
    assert relative_error(fused(kernels, matrix, rows, **keywords), expected) < tolerance


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_back_its_rows(form, shuffled):
    kernels, table = triton_kernels(), random_quantized(FORMS[form], 9, 1100, shuffled=shuffled)
    ids = torch.tensor([8, 0, 3], dtype=torch.int32)
    rows = kernels.embed(kernels.pack_embedding(table), ids.to(DEVICE)).cpu()
    # A GPU fuses the product with the offset, and so rounds once less.
    torch.testing.assert_close(rows, table.dequantize()[ids], rtol=0, atol=0 if DEVICE == "cpu" else 1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_products_agree_with_the_reference(form):
    for rows in (1, 5):
        assert_agrees(triton_kernels(), random_quantized(FORMS[form], 6, INPUTS), rows, gated=True)


@pytest.mark.parametrize("rows", [1, 5, 29, 270])
@pytest.mark.parametrize("shuffled", [False, True])
def test_long_rows_in_any_order(rows, shuffled):
    matrix = random_quantized(FORMS["Q5_K"], 7, 4400 if rows < 10 else INPUTS, shuffled=shuffled)
    assert_agrees(triton_kernels(), matrix, rows, centered=rows == 5)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_share_of_the_inputs(rows):
    matrix = random_quantized(FORMS["asymmetric 4"], 37, 512).with_inputs(slice(100, 333))
    assert (matrix.order < 0).any()
    assert_agrees(triton_kernels(), matrix, rows)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_table_is_its_own_head(rows, shuffled):
    table = random_quantized(FORMS["Q6_K"], 37, INPUTS, shuffled=shuffled)
    actual, expected = (
        each.logits(values(each, rows, INPUTS), each.pack_embedding(table), Norm(values(each, INPUTS), 1e-5)).cpu()
        for each in (triton_kernels(int8=True), ReferenceKernels())
    )
    assert relative_error(actual, expected) < 2e-6


@pytest.mark.parametrize("gated", [False, True])
def test_stacked_projections_in_different_forms(gated):
    parts = [random_quantized(FORMS[form], 5, INPUTS) for form in ("Q4_K", "Q6_K")]
    actual, expected = (
        each.linear(values(each, 2, INPUTS), each.pack_stacked(parts, None, Activation.SILU, gated)).cpu()
        for each in (triton_kernels(), ReferenceKernels())
    )
    assert relative_error(actual, expected) < 2e-6


@pytest.mark.parametrize(("form", "stored_bits"), STORED_BITS.items())
def test_weights_stay_near_their_stored_size(form, stored_bits):
    layer = triton_kernels(int8=True).pack(random_quantized(FORMS[form], 4, 1024))
    bits = sum(array.nbytes for array in layer.layout.arrays if array is not None) * 8 / 4096
    assert stored_bits <= bits < 1.06 * stored_bits


def test_packing_reads_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(quantized, "_WEIGHTS_AT_ONCE", 1024)
    matrix, counts = random_quantized(FORMS["Q5_K"], 11, 256), []

    def read(first, end):
        counts.append(end - first)
        return matrix.read(first, end)

    kernels = triton_kernels()
    table = kernels.pack_embedding(dataclasses.replace(matrix, read=read))
    assert max(counts) == 4
    torch.testing.assert_close(kernels.embed(table, torch.arange(11, device=DEVICE)).cpu(), matrix.dequantize())


@pytest.mark.parametrize("rows", [1, 5])
def test_float16_activations(rows):
    assert_agrees(triton_kernels(torch.float16), random_quantized(FORMS["asymmetric 4"], 6, INPUTS), rows, 3e-3)


@needs_gpu
@pytest.mark.parametrize("form", FORMS)
def test_bfloat16_at_a_real_width(form):
    kernels, matrix = triton_kernels(torch.bfloat16), random_quantized(FORMS[form], 2048, 4096)
    for rows in (1, 5, 64, 300):
        assert_agrees(kernels, matrix, rows, 2e-2, gated=True)


@needs_gpu
def test_packing_takes_no_more_device_memory_than_it_keeps():
    matrix = random_quantized(FORMS["Q4_0"], 8192, 4096)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    triton_kernels(torch.bfloat16).pack(matrix)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * 8192 * 4096 * 4.5 / 8
