import pytest
import torch

from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.adapter_cases import TERM_CASES, run_terms

# Runs that cross a tile's end, and a slot that comes back.
_SLOTS = [1, 0, 2, 3, 4, 5, 1, 1, *[2] * 27, 3, 3]


@pytest.mark.parametrize("case", TERM_CASES)
def test_each_row_gets_its_own_terms_with_the_bits_that_it_has_alone(backend, case):
    kernels = backend()
    together = run_terms(kernels, case, _SLOTS)
    torch.testing.assert_close(together, run_terms(ReferenceKernels(), case, _SLOTS), atol=2e-5, rtol=1e-5)
    for row in (0, 20, 36):
        assert torch.equal(together[row], run_terms(kernels, case, _SLOTS, slice(row, row + 1))[0])
