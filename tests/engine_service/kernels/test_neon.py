"""The kernels for Arm, cross-compiled and emulated. Debian has the tools as g++-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from engine_service.kernels.cpu import build
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout
from engine_service.kernels.cpu.quantized_panels import form_defines
from engine_service.kernels.operands import Site, SiteKind
from engine_service.kernels.terms import RowTerms, Term, TermTable, in_panels
from tests.support.kernel_cases import relative_error
from tests.support.quantized_cases import FORMS, random_quantized

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# As in emulated.cpp.
ROWS, INPUTS, OUTPUTS, HEAD_DIM = 300, 512, 96, 24
CASES = [
    *((form, "neon-dot", True) for form in FORMS if form != "float8"),
    *((form, "neon", True) for form in ("Q8_0", "Q4_K")),
    *((form, "neon", False) for form in ("Q6_K", "MXFP4", "float8")),
]


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
    ),
]


def emulate(source, target, defines, tensors, folder):
    """Gives the floats that the program writes."""
    flags = ["-std=c++17", "-O2", "-static", "-pthread", "-ffp-contract=off", *build.INSTRUCTION_SETS[target][1]]
    sources = [f"-I{Path(build.__file__).with_name('native')}", Path(__file__).with_name(source)]
    subprocess.run([COMPILER, *flags, *defines, *sources, "-o", folder / "run"], check=True)
    given = b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors if each is not None)
    done = subprocess.run([EMULATOR, "-cpu", "max", folder / "run"], input=given, capture_output=True, check=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)


@pytest.mark.parametrize(("form", "target", "integer"), CASES)
def test_products_have_the_bits_of_this_processors_and_attention_agrees(tmp_path, form, target, integer):
    weight = random_quantized(FORMS[form], OUTPUTS, INPUTS)
    x = torch.randn(ROWS, INPUTS, generator=torch.Generator().manual_seed(0))
    defines = form_defines(FORMS[form], integer)
    results = emulate("emulated.cpp", target, defines, [*weight.read(0, OUTPUTS), x], tmp_path)
    product, attended = results.tensor_split([ROWS * OUTPUTS])

    kernels = CpuKernels(build.supported_instruction_sets()[0], 1, Layout.INT8 if integer else None)
    assert torch.equal(product, kernels.linear(x, kernels.pack(weight)).flatten())
    queries, keys, values = product.view(ROWS, 4, HEAD_DIM).transpose(0, 1).split([2, 1, 1])
    keys, values = keys.half().float(), values.half().float()
    expected = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=1 / 64, enable_gqa=True)
    assert relative_error(attended, expected.transpose(0, 1).flatten()) < 1e-5


def test_adapters_terms_have_the_bits_of_this_processors(tmp_path):
    # As in emulated_adapt.cpp.
    inputs, outputs, rank, slots = 75, 37, 19, torch.arange(3, dtype=torch.int32).repeat_interleave(7)
    torch.manual_seed(0)
    site, given = Site.whole(SiteKind.PROJECTION, "", outputs, inputs), []
    table = TermTable([[site]], {}, 3, torch.device("cpu"))
    for slot, dtype in enumerate((torch.float32, torch.float16, torch.bfloat16)):
        down, up = (in_panels(torch.randn(shape).to(dtype)) for shape in ((rank, inputs), (outputs, rank)))
        table.fill(slot, {site: Term(down, up, 0.7, *torch.randn(2, outputs))})
        given += table.term(slot, site).tensors
    x, y = torch.randn(len(slots), inputs), torch.randn(len(slots), outputs)
    emulated = emulate("emulated_adapt.cpp", "neon", [], [*given, x, y, slots], tmp_path)

    kernels = CpuKernels(build.supported_instruction_sets()[0], 1, None)
    assert torch.equal(emulated, kernels.adapt(y, x, RowTerms(table, [site], slots)).flatten())
