"""The CPU kernels on quantized weights."""

import pytest
import torch

from engine_service.kernels.cpu.build import supported_instruction_sets
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout
from engine_service.kernels.layout import KVLayout, LayerCache
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import RowBuffers
from engine_service.kernels.quantized import Blocks, Quantized, dense
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.kernel_cases import relative_error
from tests.support.quantized_cases import FORMS, random_quantized

INPUTS = 500
X = torch.randn(29, INPUTS, generator=torch.Generator().manual_seed(0))


def product(kernels, weight, x=X):
    return kernels.linear(x, kernels.pack(weight))


@pytest.mark.parametrize("form", FORMS)
def test_float_products_have_the_bits_of_the_widened_weights(instruction_set, form):
    if instruction_set != supported_instruction_sets()[0] and form not in ("Q4_0", "Q4_K", "Q6_K", "float8"):
        pytest.skip("each takes a compilation, and the test below covers this form's unpacking")
    kernels, weight = CpuKernels(instruction_set, 2), random_quantized(FORMS[form], 75, INPUTS)
    ids = torch.tensor([74, 0, 31, 32, 17], dtype=torch.int32)
    rows = kernels.embed(kernels.pack_embedding(weight), torch.arange(75))
    torch.testing.assert_close(rows, weight.dequantize(), rtol=0, atol=1e-7)
    assert torch.equal(kernels.embed(kernels.pack_embedding(weight), ids), rows[ids])
    assert torch.equal(product(kernels, weight), product(kernels, rows))


@pytest.mark.parametrize("form", FORMS)
def test_integer_products_round_only_the_inputs_and_ignore_the_batch(instruction_set, form):
    weight = random_quantized(FORMS[form], 75, INPUTS)
    whole = product(CpuKernels(instruction_set, 1, Layout.INT8), weight)
    kernels = CpuKernels(instruction_set, 3, Layout.INT8)
    for rows in (slice(7, 8), slice(3, 5), slice(9, 25)):
        assert torch.equal(product(kernels, weight, X[rows]), whole[rows])
    assert relative_error(whole, product(ReferenceKernels(), weight)) < 1e-2
    if not FORMS[form].is_float8:
        # Each chunk of these has the scale 1, so that nothing is rounded.
        whole_numbers = (X * 40).round().clamp(-127, 127).index_fill(1, torch.arange(0, INPUTS, 32), 127)
        expected = product(ReferenceKernels(), weight, whole_numbers)
        assert relative_error(product(kernels, weight, whole_numbers), expected) < 1e-5


@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if not form.is_float8])
def test_no_code_overflows_with_the_largest_inputs(instruction_set, form):
    count = 2 ** FORMS[form].bits
    blocks = random_quantized(FORMS[form], count, 256).read(0, count)
    codes = torch.arange(count, dtype=torch.uint8)[:, None].expand(count, 256)
    weight = Quantized(FORMS[form], (count, 256), lambda first, end: Blocks(codes, *blocks[1:]))
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    actual = product(CpuKernels(instruction_set, 1, Layout.INT8), weight, x)
    assert relative_error(actual, product(ReferenceKernels(), weight, x)) < 1e-5


@pytest.mark.parametrize("form", [None, "Q4_0", "Q4_K"])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_rounding_the_inputs_does_not_hide_one_that_is_not_finite(instruction_set, form, broken):
    weight = random_quantized(FORMS[form], 75, INPUTS) if form else torch.randn(75, INPUTS)
    x = X[:2].clone()
    x[0, 100] = broken
    finite = product(CpuKernels(instruction_set, 1, Layout.INT8), weight, x).isfinite()
    assert not finite[0].any()
    assert finite[1].all()


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_ranks_share_of_the_inputs_need_not_be_whole_blocks(instruction_set, shuffled):
    kernels, weight = CpuKernels(instruction_set, 2), random_quantized(FORMS["Q4_K"], 40, INPUTS, shuffled=shuffled)
    assert torch.equal(kernels.embed(kernels.pack_embedding(weight), torch.arange(40)), weight.dequantize())
    for own in (slice(0, 256), slice(100, 200), slice(250, INPUTS)):
        assert torch.equal(weight.with_inputs(own).dequantize(), weight.dequantize()[:, own])
        expected = X[:, own] @ weight.dequantize()[:, own].T
        assert relative_error(product(kernels, weight.with_inputs(own), X[:, own]), expected) < 2e-6


@pytest.mark.parametrize(
    ("kinds", "gated"),
    [
        (["Q4_K", "Q4_K", "Q6_K"], False),
        (["Q4_0", None, "Q4_0"], False),
        (["Q4_K"] * 2, True),
        (["Q4_K", "Q6_K"], True),
    ],
)
def test_stacked_projections_may_mix_their_forms(instruction_set, kinds, gated):
    weights = [random_quantized(FORMS[kind or "Q8_0"], 21, INPUTS, seed=seed) for seed, kind in enumerate(kinds)]
    weights = [weight if kind else dense(weight) for weight, kind in zip(weights, kinds, strict=True)]
    bias, norm = torch.linspace(-1, 1, 21 * len(kinds)), Norm(torch.linspace(0.5, 1.5, INPUTS), 1e-5)
    reference, kernels = ReferenceKernels(), CpuKernels(instruction_set, 2)
    whole = reference.pack(torch.cat([dense(weight) for weight in weights]), bias, Activation.SILU, gated)
    expected = reference.linear(X, whole, norm)
    for each in (reference, kernels):
        layer = each.pack_stacked(weights, bias, Activation.SILU, gated)
        assert relative_error(each.linear(X, layer, norm), expected) < 2e-6

    layout = KVLayout([LayerCache(1, 16)], torch.float32)
    buffers = RowBuffers(layout, torch.zeros(1, layout.block_bytes, dtype=torch.uint8), len(X), 4)
    program = kernels.compile(lambda ops, hidden, _rows: ops.linear(hidden, layer, norm), buffers, INPUTS)
    assert torch.equal(program(X), kernels.linear(X, layer, norm))


def test_a_matrix_of_many_runs_is_packed_whole(instruction_set):
    kernels, weight = CpuKernels(instruction_set, 2), random_quantized(FORMS["Q4_0"], 4302, INPUTS)
    for gated in (False, True):
        actual, expected = (kernels.linear(X, kernels.pack(each, gated=gated)) for each in (weight, dense(weight)))
        assert torch.equal(actual, expected)
