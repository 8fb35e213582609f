"""Picks the kernels for a device and a precision."""

import logging

import torch

from engine_service.kernels.cpu.build import BuildError, supported_instruction_sets
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.cpu.panels import Layout
from engine_service.kernels.interface import Kernels
from engine_service.kernels.reference.kernels import ReferenceKernels
from engine_service.runtime.cores import available_cores
from tandem.errors import StartupError
from tandem.settings.engine import Device, EngineSettings, Precision
from tandem.settings.torchrun import local_ranks

logger = logging.getLogger(__name__)

# Model types, by how they begin, whose activations pass float16's largest value.
_OVERFLOW_FLOAT16 = ("t5", "mt5", "umt5", "gemma", "paligemma", "vaultgemma")


def choose_kernels(
    settings: EngineSettings,
    stored: torch.dtype | None,
    rank: int = 0,
    *,
    quantized: bool = False,
    model_type: str = "",
) -> tuple[Kernels, Precision]:
    on_gpu = settings.device is not Device.CPU and torch.cuda.is_available()
    if settings.device is Device.CUDA and not on_gpu:
        raise StartupError(f"--device cuda needs a GPU, and torch {torch.__version__} finds none")
    precision = settings.precision
    if precision is Precision.AUTO:
        precision = Precision.HALF if on_gpu else Precision.INT8 if quantized else Precision.EXACT
    # torch is left with small rows of scores. Its threads would spin against the kernels', and split its sums.
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(rank)
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = gpu_dtype(precision, stored, model_type, has_bfloat16=has_bfloat16)
        return _cuda_kernels(dtype, precision, settings), precision
    threads = max((settings.threads or available_cores()) // local_ranks(settings), 1)
    return _cpu_kernels(precision, threads), precision


def gpu_dtype(precision: Precision, stored: torch.dtype | None, model_type: str, *, has_bfloat16: bool) -> torch.dtype:
    """Of activations, and of weights that are kept as floats."""
    if precision is Precision.EXACT:
        return torch.float32
    overflowing = model_type.startswith(_OVERFLOW_FLOAT16)
    if has_bfloat16 and (overflowing or stored != torch.float16):
        return torch.bfloat16
    if overflowing:
        logger.warning("%s overflows float16, and this GPU has no bfloat16, so it runs in float32", model_type)
        return torch.float32
    return torch.float16


def _cuda_kernels(dtype: torch.dtype, precision: Precision, settings: EngineSettings) -> Kernels:
    from engine_service.kernels.cuda.kernels import CudaKernels

    return CudaKernels(dtype, int8=precision is Precision.INT8, deterministic=settings.deterministic)


def _cpu_kernels(precision: Precision, threads: int) -> Kernels:
    instruction_sets = supported_instruction_sets()
    if precision is Precision.HALF and "avx512-bf16" not in instruction_sets:
        raise StartupError(
            "--precision half needs AVX-512 bfloat16 instructions, which this processor lacks; use exact or int8"
        )
    layout = {Precision.HALF: Layout.BFLOAT16_DOT, Precision.INT8: Layout.INT8}.get(precision)
    reason = "this processor has neither AVX2 nor NEON"
    # An older compiler may not know the newest instructions.
    for instruction_set in instruction_sets[: 1 if precision is Precision.HALF else None]:
        try:
            return CpuKernels(instruction_set, threads, layout)
        except BuildError as error:
            reason = str(error)
    if layout is not None:
        raise StartupError(f"--precision {precision} needs the CPU kernels, but {reason}")
    logger.warning("Running on plain torch, which is several times slower: %s", reason)
    torch.set_num_threads(threads)
    return ReferenceKernels()
