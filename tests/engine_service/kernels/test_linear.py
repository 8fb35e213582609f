import pytest
import torch

from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.kernel_cases import LINEAR_CASES, relative_error, run_linear, run_normalize

TOLERANCES = {"exact": 2e-6, "half": 1e-2, "int8": 2e-2}


@pytest.mark.parametrize("case", LINEAR_CASES)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_linear_agrees_with_the_reference(backend, precision, case):
    kernels = backend(precision)
    for rows in (1, 5, 29):
        expected = run_linear(ReferenceKernels(), slice(rows), **LINEAR_CASES[case])
        assert relative_error(run_linear(kernels, slice(rows), **LINEAR_CASES[case]), expected) < TOLERANCES[precision]


@pytest.mark.parametrize("rows", [1, 270])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_long_rows_agree_with_the_reference(backend, precision, rows):
    expected = run_linear(ReferenceKernels(), slice(rows), 2100, 19, norm="rms")
    assert (
        relative_error(run_linear(backend(precision), slice(rows), 2100, 19, norm="rms"), expected)
        < TOLERANCES[precision]
    )


@pytest.mark.parametrize("layout", [None, Layout.INT8])
@pytest.mark.parametrize("case", LINEAR_CASES)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(instruction_set, layout, case):
    whole = run_linear(CpuKernels(instruction_set, 1, layout), slice(300), 1100, **LINEAR_CASES[case])
    kernels = CpuKernels(instruction_set, 3, layout)
    for rows in (slice(7, 8), slice(3, 16), slice(100, 300)):
        assert torch.equal(run_linear(kernels, rows, 1100, **LINEAR_CASES[case]), whole[rows])


@pytest.mark.parametrize("layout", [None, Layout.FLOAT16, Layout.BFLOAT16, Layout.INT8])
def test_stripes_give_the_same_bits_apart_and_interleaved(instruction_set, layout):
    results, table = [], torch.randn(101, 45).bfloat16()
    for apart in (False, True):
        kernels = CpuKernels(instruction_set, 2, layout)
        kernels.stripes_apart = apart
        results.append(torch.cat([run_linear(kernels, slice(rows), 1100, 70) for rows in (1, 40)]))
        assert torch.equal(kernels.embed(kernels.pack_embedding(table), torch.arange(101)), table.float())
    assert torch.equal(*results)


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("precision", ["exact", "half"])
def test_a_norm_with_a_residual_agrees_with_the_reference(backend, precision, kind):
    actual, expected = (run_normalize(each, slice(11), 77, kind) for each in (backend(precision), ReferenceKernels()))
    assert relative_error(actual, expected) < TOLERANCES[precision]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_head_applies_its_activation(backend, rows):
    kernels, x = backend(), torch.linspace(-3, 3, rows * 32).view(rows, 32)
    logits = kernels.logits(x.to(kernels.device), kernels.pack(torch.eye(32), None, Activation.TANH))
    torch.testing.assert_close(logits.cpu(), x.tanh(), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("activation", list(Activation))
def test_activations_hold_over_the_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-12, 12, 251), torch.tensor([-1e4, -100.0, 0.0, 100.0, 1e4])]).view(-1, 32)
    kernels, reference = backend(), ReferenceKernels()
    actual = kernels.linear(x.to(kernels.device), kernels.pack(torch.eye(32), None, activation))
    expected = reference.linear(x, reference.pack(torch.eye(32), None, activation))
    torch.testing.assert_close(actual.cpu(), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_embedding_reads_back_the_stored_rows(backend, stored):
    kernels, table = backend(), torch.randn(101, 45).to(stored)
    ids = torch.tensor([100, 0, 31, 32, 17], dtype=torch.int32)
    assert torch.equal(kernels.embed(kernels.pack_embedding(table), ids.to(kernels.device)).cpu(), table[ids].float())


def test_the_rowwise_operators_agree_with_the_reference(backend):
    def run(kernels):
        generator = torch.Generator().manual_seed(0)
        x, y = torch.randn(2, 11, 69, generator=generator).to(kernels.device)
        return [
            kernels.columns(x, 5, 42, 0.3),
            kernels.add(x, y, -1.5),
            kernels.multiply(x, y, Activation.RELU_SQUARED),
            kernels.multiply(kernels.columns(x, 68, 69), y, Activation.SIGMOID),
            kernels.normalize(x, Norm(y[0], 1e-5, groups=3), y),
        ]

    for actual, expected in zip(run(backend()), run(ReferenceKernels()), strict=True):
        assert relative_error(actual.cpu(), expected) < TOLERANCES["exact"]
