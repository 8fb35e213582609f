import pytest
import torch

from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.kernel_cases import relative_error
from tests.support.recurrence_cases import RECURRENCE_CASES, run_recurrence

LENGTHS = [21, 3]
# The first sequence passes a block's end inside a step, and later goes back to the snapshot that it left there.
STEPS = [[1, 2], [3, 2], [20, 3], [18, 3], [21, 3]]


@pytest.mark.parametrize("case", RECURRENCE_CASES)
def test_steps_agree_with_the_reference_on_whole_sequences(backend, case):
    expected = run_recurrence(ReferenceKernels(), RECURRENCE_CASES[case], LENGTHS, [LENGTHS])
    for actual, whole in zip(run_recurrence(backend(), RECURRENCE_CASES[case], LENGTHS, STEPS), expected, strict=True):
        assert relative_error(actual, whole) < 2e-6


@pytest.mark.parametrize("case", RECURRENCE_CASES)
def test_a_row_has_the_same_bits_in_any_steps_on_any_threads(instruction_set, case):
    (alone,) = run_recurrence(CpuKernels(instruction_set, 1), RECURRENCE_CASES[case], LENGTHS[:1], [LENGTHS[:1]])
    assert torch.equal(run_recurrence(CpuKernels(instruction_set, 3), RECURRENCE_CASES[case], LENGTHS, STEPS)[0], alone)
