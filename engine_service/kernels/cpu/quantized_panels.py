"""Lays quantized weights out in the panels that native/blocks.h reads."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_service.kernels.cpu.build import BuildError, compiled_library
from engine_service.kernels.cpu.panels import split_columns
from engine_service.kernels.host_memory import HugePageArena
from engine_service.kernels.quantized import Blocks, Form, Quantized, row_runs
from tandem.errors import StartupError

_SCALE_TYPES = {torch.float16: "Float16", torch.bfloat16: "Bfloat16", torch.float32: "float"}


@dataclass(frozen=True)
class QuantizedLayout:
    """It describes weights of uint8 [panels, blocks, bytes]."""

    library: ctypes.CDLL
    columns: int
    order: Tensor | None


def form_defines(form: Form, integer: bool) -> list[str]:
    values = {
        "ARITHMETIC": "IntegerArithmetic" if integer else "FloatArithmetic",
        "SCALE": _SCALE_TYPES[form.scale_type],
        "LEVELS": ",".join(map(str, form.levels)),
        "HAS_LEVELS": int(bool(form.levels)),
    }
    for name in ("bits", "block", "zero", "is_float8", "has_offsets", "group", "has_small_steps"):
        values[name.upper()] = int(getattr(form, name))
    return [f"-DFORM_{name}={value}" for name, value in values.items()]


@functools.cache
def form_library(instruction_set: str, form: Form, integer: bool) -> ctypes.CDLL:
    """A library for each form keeps its loops free of choices, and compiles only what a model uses."""
    defines = form_defines(form, integer)
    try:
        library = compiled_library("form_library.cpp", instruction_set, defines, f"kernels for {form.bits}-bit weights")
    except BuildError as error:
        raise StartupError(f"Quantized weights need kernels of their own, but {error}") from error
    library.tandem_routines.restype = ctypes.c_void_p
    return library


def pack_panels(
    weight: Quantized, library: ctypes.CDLL, lanes: int, gated: bool, arena: HugePageArena, threads: int
) -> Tensor:
    halves = (weight[: len(weight) // 2], weight[len(weight) // 2 :]) if gated else (weight,)
    per_panel = lanes if gated else 2 * lanes
    panels, blocks = -(-len(halves[0]) // per_panel), weight.columns // weight.form.block
    packed = arena.take(panels * blocks * library.tandem_block_bytes()).view(panels, blocks, -1)

    @torch.inference_mode()
    def pack_run(rows: slice) -> None:
        run = Blocks.joined([half.read(rows.start, rows.stop) for half in halves])
        run = run.map(lambda each: split_columns(each, lanes, gated).contiguous())
        addresses = (ctypes.c_void_p * len(run))(*(None if each is None else each.data_ptr() for each in run))
        library.tandem_pack(addresses, len(run.codes), blocks, _pointer(packed[rows.start // per_panel]))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(pack_run, row_runs(len(halves[0]), len(halves) * weight.columns, per_panel)))
    return packed


def read_rows(packed: Tensor, layout: QuantizedLayout, ids: Tensor, width: int) -> Tensor:
    """Rows of the original weight, as float32."""
    rows, ids = torch.empty(len(ids), layout.columns), ids.long().contiguous()
    layout.library.tandem_read_rows(_pointer(packed), packed.shape[1], _pointer(ids), len(ids), _pointer(rows))
    if layout.order is None:
        return rows[:, :width].contiguous()
    return rows[:, layout.order.argsort()[-width:]]


def _pointer(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())
