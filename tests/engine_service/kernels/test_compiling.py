"""The Triton kernels are compiled for each kind of GPU, with the options of their real launches. That needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import engine_service.kernels
from tests.support.compile_kernels import SHARED_KILOBYTES

pytest.importorskip("triton")


def compiled(capability, cases):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), cases]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert kernels
    assert [each for each in kernels if each["shared"] > SHARED_KILOBYTES[capability] * 1024] == []
    # One that may start before the last has ended must wait before it reads.
    assert [each for each in kernels if each["starts_early"] and not each["waits"]] == []
    return kernels


def test_every_kernel_compiles_for_hopper():
    sources = (Path(engine_service.kernels.__file__).parent / "cuda").glob("*.py")
    written = {name for file in sources for name in re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE)}
    assert {each["kernel"] for each in compiled(90, "sample")} == written


@pytest.mark.parametrize("capability", [75, 86])
def test_the_widest_attention_fits_in_a_small_gpu(capability):
    compiled(capability, "widest")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", SHARED_KILOBYTES)
def test_every_kernel_fits_in_shared_memory(capability):
    compiled(capability, "everything")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_form_of_weights_compiles_for_hopper():
    compiled(90, "forms")
