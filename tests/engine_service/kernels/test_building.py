import os
import platform
import subprocess
import sys

import pytest
import torch

from engine_service.kernels.cpu import build
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.layout import KVLayout, LayerCache
from engine_service.kernels.paging import RowBuffers


def _buffers():
    layout = KVLayout([LayerCache(1, 16)], torch.float32)
    return RowBuffers(layout, torch.zeros(1, layout.block_bytes, dtype=torch.uint8), 40, 4)


def test_a_program_gives_the_bits_of_its_calls_for_any_row_count(instruction_set):
    kernels = CpuKernels(instruction_set, 2)
    layers = [kernels.pack(torch.randn(33, 33) / 6) for _ in range(5)]

    def forward(ops, first, _rows):
        hidden = first
        for layer in layers:
            hidden = ops.linear(ops.linear(hidden, layer), layer, residual=hidden)
        return ops.linear(hidden, layers[0], residual=first)

    program = kernels.compile(forward, _buffers(), 33)
    for rows in (40, 1, 13):
        x = torch.randn(rows, 33)
        assert torch.equal(program(x), forward(kernels, x, None))


def test_a_program_refuses_arithmetic_that_it_could_not_replay(instruction_set):
    kernels = CpuKernels(instruction_set, 1)
    layer = kernels.pack(torch.randn(8, 8))
    with pytest.raises(TypeError, match="computes with torch"):
        kernels.compile(lambda ops, hidden, _rows: ops.linear(hidden * 2, layer), _buffers(), 8)


def test_a_library_that_is_cut_short_is_built_again(tmp_path):
    code = "from engine_service.kernels.cpu import build; build.load_library(build.supported_instruction_sets()[-1])"

    def load():
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)

    load()
    (library,) = tmp_path.glob("tandem/*.so")
    size = library.stat().st_size
    os.truncate(library, size // 3)
    load()
    assert size in [file.stat().st_size for file in tmp_path.glob("tandem/*.so")]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("name", ["avx2", "avx512", "avx512-bf16"])
def test_the_kernels_compile_for_processors_that_are_not_at_hand(tmp_path, name):
    build._compile(tmp_path / "kernels.so", "library.cpp", [*build._FLAGS, *build.INSTRUCTION_SETS[name][1]])
    assert b"tandem_run" in (tmp_path / "kernels.so").read_bytes()
