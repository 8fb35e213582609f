"""Installs the peers and converts models for them, in the user's cache folder. A finished step is never repeated."""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks.rounds import progress
from benchmarks.systems.peer import Launch
from benchmarks.systems.process import REPOSITORY, core_count

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem" / "peers"
PYTHON = str(HOME / "env" / "bin" / "python")
# Its source package holds the whole of llama.cpp, and ctypes bindings that match it.
LLAMA_CPP_PYTHON = "0.3.38"


class MissingError(Exception):
    pass


def llama_cpp(model: str, weights: str) -> Launch:
    folder = HOME / "llama.cpp"
    source, build = folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}", folder / "build"
    _install("llama.cpp", "diskcache", "jinja2", "numpy", "typing-extensions")
    _once(f"source of llama.cpp {LLAMA_CPP_PYTHON}", _fetch_llama_cpp, folder)
    _once(f"build of llama.cpp {LLAMA_CPP_PYTHON}", _build_llama_cpp, source / "vendor" / "llama.cpp", build)
    environment = {"PYTHONPATH": str(source), "LLAMA_CPP_LIB_PATH": str(build / "bin")}
    return Launch(PYTHON, "run_llama_cpp", _gguf(model, weights), weights, environment)


def openvino(model: str, weights: str) -> Launch:
    _install("OpenVINO", "openvino-genai==2026.4.1.0")
    return Launch(PYTHON, "run_openvino", _gguf(model, weights), weights)


def ctranslate2(model: str, weights: str) -> Launch:
    _install("CTranslate2", "ctranslate2==4.9.4", "faster-whisper==1.2.1")
    # One conversion serves both precisions: CTranslate2 quantizes as it loads.
    folder = _convert("to_ctranslate2", model, "ct2")
    return Launch(PYTHON, "run_faster_whisper" if "whisper" in model else "run_ctranslate2", folder, weights)


def transformers(model: str, weights: str) -> Launch:
    return Launch(sys.executable, "run_transformers", model, weights)


def tandem(model: str, precision: str, commit: str | None) -> Launch:
    """The source of a commit, or else of the working tree, with this environment's packages."""
    source = HOME / "tandem" / commit if commit else REPOSITORY
    if commit:
        _once(f"source of Tandem {commit}", _export, commit, source)
    environment = {
        "BENCHMARK_SOURCE": str(source),
        # Ahead of any installed Tandem. The last entry is for the benchmark's own code.
        "PYTHONPATH": os.pathsep.join(map(str, [source, source / "clients" / "python", REPOSITORY])),
        # Or `python -m` would put the working tree first.
        "PYTHONSAFEPATH": "1",
    }
    return Launch(sys.executable, "run_tandem", model, precision, environment)


def _export(commit: str, folder: Path) -> None:
    """Leaves out the commit's benchmarks, which would hide these."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as packed:
        _run("git", "archive", "--output", packed.name, commit, "--", ":!benchmarks")
        with tarfile.open(packed.name) as archive:
            archive.extractall(folder, filter="data")


def _gguf(model: str, weights: str) -> str:
    return _convert("to_gguf", model, f"{weights}.gguf", weights)


def _convert(module: str, model: str, suffix: str, *arguments: str) -> str:
    _install("converters", "gguf", "sentencepiece", "torch==2.13.0", "transformers>=5.17,<6")
    target = HOME / "models" / f"{model.rpartition('/')[2]}.{suffix}"
    target.parent.mkdir(exist_ok=True)
    _once(target.name, _run, PYTHON, "-m", f"benchmarks.peers.{module}", model, target, *arguments)
    return str(target)


def _install(name: str, *requirements: str) -> None:
    _once("environment", _run, sys.executable, "-m", "venv", HOME / "env")
    _once(f"packages for {name}", _run, PYTHON, "-m", "pip", "install", *requirements)


def _fetch_llama_cpp(folder: Path) -> None:
    flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(folder)]
    _run(PYTHON, "-m", "pip", "download", *flags, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
    with tarfile.open(folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def _build_llama_cpp(source: Path, build: Path) -> None:
    wanted = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON", "-DGGML_METAL=OFF"]
    unwanted = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
    _run("cmake", "-S", source, "-B", build, *wanted, *unwanted)
    _run("cmake", "--build", build, "--target", "llama", "--parallel", str(core_count()))


def _once(step: str, action: Callable[..., None], *arguments: str | Path) -> None:
    if problem := _attempt(step, action, *arguments):
        raise MissingError(problem)


@cache
def _attempt(step: str, action: Callable[..., None], *arguments: str | Path) -> str | None:
    """Says what went wrong. Cached, so that a step that fails is tried once a run."""
    stamp = HOME / "done" / step
    if stamp.exists():
        return None
    progress(f"Setting up in {HOME}: {step}")
    try:
        stamp.parent.mkdir(parents=True, exist_ok=True)
        action(*arguments)
    except OSError as error:
        return f"{step}: {error}"
    except subprocess.CalledProcessError as error:
        return f"{step}: {error.output[-1000:]}"
    stamp.touch()
    return None


def _run(*command: str | Path) -> None:
    subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
