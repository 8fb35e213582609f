"""The dry run of projections that are stored in different forms, and so stay in parts."""

import subprocess
import sys

import pytest
import torch

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.operands import Activation, Linear


def width_of(sizes, *, gated):
    parts = tuple(Linear(torch.empty(0), None, 8, size, Activation.NONE, False) for size in sizes)
    layer = Linear(torch.empty(0), None, 8, sizes[0] if gated else sum(sizes), Activation.NONE, gated, parts=parts)
    return DryRun().linear(torch.empty(1, 8, device="meta"), layer).shape[1]


def test_parts_are_joined():
    assert (width_of([6, 2, 2], gated=False), width_of([6, 6], gated=True)) == (10, 6)


def test_a_gate_must_be_as_wide_as_its_values():
    with pytest.raises(ValueError, match="5"):
        width_of([6, 5], gated=True)


def test_it_does_not_import_the_compiler_of_torch():
    script = f"""
import sys
from {__name__} import width_of
width_of([6, 2], gated=False), width_of([6, 6], gated=True)
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
