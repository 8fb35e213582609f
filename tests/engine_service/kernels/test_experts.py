import pytest
import torch

from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.expert_cases import NEURONS, ROUTINGS, STORAGES, run_experts, run_route
from tests.support.kernel_cases import relative_error

TOLERANCES = {"exact": 3e-6, "half": 2e-2, "int8": 4e-2}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routes_agree_with_the_reference(backend, routing):
    actual, expected = (run_route(each, 9, routing) for each in (backend(), ReferenceKernels()))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_rows_that_tie_or_are_not_finite_choose_experts_that_exist_each_once(backend, routing):
    x = torch.tensor([0.0, torch.nan, torch.inf, 1e30])[:, None].repeat(1, 45)
    for route in run_route(backend(), 4, routing, x):
        numbers = route.chunk(2)[0].tolist()
        assert len(set(numbers) & set(range(24))) == len(numbers)


def test_of_equal_experts_the_first_are_chosen(backend):
    assert run_route(backend(), 1, "softmax", torch.zeros(1, 45))[0, :3].tolist() == [0, 1, 2]


def test_a_lossy_precision_does_not_round_the_router(instruction_set):
    exact, lossy = (run_route(CpuKernels(instruction_set, 1, layout), 9, "softmax") for layout in (None, Layout.INT8))
    assert torch.equal(exact, lossy)


@pytest.mark.parametrize("neurons", NEURONS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_experts_agree_with_the_reference(backend, precision, neurons):
    kernels = backend(precision)
    for rows in (slice(1), slice(7)):
        actual, expected = (run_experts(each, rows, neurons) for each in (kernels, ReferenceKernels()))
        assert relative_error(actual, expected) < TOLERANCES[precision]


@pytest.mark.parametrize("storage", STORAGES)
def test_experts_agree_however_they_are_stored(backend, storage):
    kernels = backend()
    for rows in (slice(1), slice(5)):
        actual, expected = (run_experts(each, rows, "clamped", storage) for each in (kernels, ReferenceKernels()))
        assert relative_error(actual, expected) < TOLERANCES["exact"]


@pytest.mark.parametrize("rows", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_experts_with_several_tiles_of_rows_agree_with_the_reference(backend, rows):
    actual, expected = (run_experts(each, slice(rows), "gated") for each in (backend(), ReferenceKernels()))
    assert relative_error(actual, expected) < TOLERANCES["exact"]


@pytest.mark.parametrize("layout", [None, Layout.INT8])
@pytest.mark.parametrize("storage", ["bfloat16", "act-order"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(instruction_set, layout, storage):
    whole = run_experts(CpuKernels(instruction_set, 1, layout), slice(400), "clamped", storage)
    kernels = CpuKernels(instruction_set, 3, layout)
    for rows in (slice(7, 8), slice(3, 16), slice(100, 400)):
        assert torch.equal(run_experts(kernels, rows, "clamped", storage), whole[rows])
