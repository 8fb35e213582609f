"""Compiles the C++ kernels for this processor, and keeps the result on disk."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "native"
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off"]
# Each entry: an instruction set's name, the processor features that it needs, and its compiler flags. Best first.
_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
INSTRUCTION_SETS = {
    name: (set(features.split()), [f"-m{feature.replace('_', '')}" for feature in features.split()])
    for name, features in {
        "avx512-bf16": f"{_AVX512} avx512_vnni avx512_bf16",
        "avx512-vnni": f"{_AVX512} avx512_vnni",
        "avx512": _AVX512,
        "avx2-vnni": f"{_AVX2} avx_vnni",
        "avx2": _AVX2,
    }.items()
} | {"neon-dot": ({"asimd", "asimddp"}, ["-march=armv8.2-a+dotprod"]), "neon": ({"asimd"}, [])}


class BuildError(Exception):
    pass


def supported_instruction_sets() -> list[str]:
    """Best first."""
    if platform.system() == "Darwin":
        features = {"asimd", "asimddp"} if platform.machine() == "arm64" else set(_AVX2.split())
    else:
        features = _processor_field("flags", "Features")
    return [name for name, (needed, _) in INSTRUCTION_SETS.items() if needed <= features]


def reads_faster_from_many_places() -> bool:
    """An Intel core reads memory a third faster from several places at once. An AMD core is faster from one."""
    return "AuthenticAMD" not in _processor_field("vendor_id")


def _processor_field(*names: str) -> set[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return set(next((line for line in lines if line.startswith(names)), "").split())


@functools.cache
def load_library(instruction_set: str) -> ctypes.CDLL:
    library = compiled_library("library.cpp", instruction_set, [], "CPU kernels")
    library.tandem_run.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    library.tandem_run.restype = library.tandem_set_threads.restype = None
    return library


def compiled_library(main_file: str, instruction_set: str, defines: list[str], title: str) -> ctypes.CDLL:
    flags = [*_FLAGS, *INSTRUCTION_SETS[instruction_set][1], *defines]
    digest = hashlib.sha256(repr((flags, platform.system(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    name = f"{instruction_set}-{digest.hexdigest()[:16]}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem"
    try:
        return _load_or_compile(folder / name, main_file, flags, title)
    except OSError as error:
        logger.warning("Cannot keep the CPU kernels in %s (%s), so every start compiles them", folder, error)
        with tempfile.TemporaryDirectory() as scratch:
            return _load_or_compile(Path(scratch) / name, main_file, flags, title)


def _load_or_compile(stem: Path, main_file: str, flags: list[str], title: str) -> ctypes.CDLL:
    """A library's name ends in a hash of its bytes, as loading one that is cut short would kill the process."""
    path = next((path for path in stem.parent.glob(f"{stem.name}-*.so") if path == _path_for(stem, path)), None)
    if path is None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an engine starting beside this one never loads half a file.
        with tempfile.TemporaryDirectory(dir=stem.parent) as scratch:
            built = Path(scratch) / "kernels.so"
            logger.info("Compiling the %s (once for each kind of processor)", title)
            _compile(built, main_file, flags)
            path = built.replace(_path_for(stem, built))
    return ctypes.CDLL(str(path))


def _path_for(stem: Path, library: Path) -> Path:
    return stem.with_name(f"{stem.name}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so")


def _compile(output: Path, main_file: str, flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    try:
        command = [*compiler, *flags, str(_SOURCES / main_file), "-o", str(output)]
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise BuildError(f"there is no C++ compiler named {compiler[0]}; install g++ or set CXX") from error
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), error.stderr.strip())
        raise BuildError(f"{compiler[0]} failed: {reason}") from error
