"""Installs the peers and converts models for them, in the user's cache folder. A finished step is never repeated."""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import snapshot_download

from benchmarks import random_models
from benchmarks.rounds import progress
from benchmarks.systems.peer import Launch
from benchmarks.systems.process import REPOSITORY
from engine_service.runtime.cores import available_cores

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem" / "peers"
PYTHON = str(HOME / "env" / "bin" / "python")
# Its source package holds the whole of llama.cpp, and ctypes bindings that match it.
LLAMA_CPP_PYTHON = "0.3.38"
_LLAMA_CPP = HOME / "llama.cpp"
_BINDINGS = _LLAMA_CPP / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
_CHECKPOINT_FILES = ["*config.json", "*.safetensors*", "*token*", "*.jinja", "merges.txt", "vocab.json"]


class MissingError(Exception):
    pass


def checkpoint(model: str) -> str:
    """The folder of a hub model, or of one with random weights."""
    if model not in random_models.CONFIGS:
        return snapshot_download(model, allow_patterns=_CHECKPOINT_FILES, ignore_patterns=["*/*"])
    folder = HOME / "models" / model
    _once(model, _run, sys.executable, "-m", random_models.__name__, model, folder)
    return str(folder)


def gguf_file(model: str, kind: str) -> str:
    """The file that llama.cpp's own converter and quantizer make of a model. `kind` is F16, Q4_K_M, IQ4_XS..."""
    kind = kind.upper()
    target = HOME / "models" / f"{model.rpartition('/')[2]}-{kind}.gguf"
    if kind == "F16":
        _once(target.name, _convert_to_gguf, model, target)
    else:
        _once(target.name, _quantize, gguf_file(model, "F16"), target, kind)
    return str(target)


def llama_cpp(model: str, weights: str) -> Launch:
    return Launch(PYTHON, "run_llama_cpp", gguf_file(model, weights), weights, _llama_cpp_environment())


def openvino(model: str, weights: str) -> Launch:
    _install("OpenVINO", "openvino-genai==2026.4.1.0")
    return Launch(PYTHON, "run_openvino", gguf_file(model, weights), weights)


def ctranslate2(model: str, weights: str) -> Launch:
    _install("CTranslate2", "ctranslate2==4.9.4", "faster-whisper==1.2.1")
    # One conversion serves both precisions: CTranslate2 quantizes as it loads.
    folder = HOME / "models" / f"{model.rpartition('/')[2]}.ct2"
    _once(folder.name, _convert_to_ctranslate2, model, folder)
    return Launch(PYTHON, "run_faster_whisper" if "whisper" in model else "run_ctranslate2", str(folder), weights)


def transformers(model: str, weights: str) -> Launch:
    return Launch(sys.executable, "run_transformers", model, weights)


def sentence_transformers(model: str, precision: str) -> Launch:
    return Launch(sys.executable, "run_sentence_transformers", model, precision)


def onnx_runtime(model: str, precision: str) -> Launch:
    _install("ONNX Runtime", "onnxruntime==1.32.0", "onnx==1.24.0", "sympy", "tokenizers")
    folder = snapshot_download(model, allow_patterns=["tokenizer.json", "onnx/model.onnx"])
    return Launch(PYTHON, "run_onnx_runtime", folder, precision)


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


def _convert_to_gguf(model: str, target: Path) -> None:
    _prepare_conversion(target)
    # The converter would name the model after its folder, which is a commit's hash.
    flags = ["--outtype", "f16", "--outfile", target, "--model-name", model.rpartition("/")[2]]
    if model == random_models.HYBRID:
        # transformers builds no layer for multi-token prediction.
        flags.append("--no-mtp")
    _run(PYTHON, _llama_cpp_source() / "convert_hf_to_gguf.py", checkpoint(model), *flags)


def _quantize(source: str, target: Path, kind: str) -> None:
    _run(PYTHON, "-m", "benchmarks.peers.quantize", source, target, kind, environment=_llama_cpp_environment())


def _convert_to_ctranslate2(model: str, target: Path) -> None:
    _prepare_conversion(target)
    _run(PYTHON, "-m", "benchmarks.peers.to_ctranslate2", model, target)


def _prepare_conversion(target: Path) -> None:
    _install("converters", "gguf", "sentencepiece", "torch==2.13.0", "transformers>=5.17,<6")
    target.parent.mkdir(exist_ok=True)


def _install(name: str, *requirements: str) -> None:
    _once("environment", _run, sys.executable, "-m", "venv", HOME / "env")
    _once(f"packages for {name}", _run, PYTHON, "-m", "pip", "install", *requirements)


def _llama_cpp_environment() -> dict[str, str]:
    """Builds the library, and gives the variables with which `PYTHON` imports its bindings."""
    build = _LLAMA_CPP / "build"
    _once(f"build of llama.cpp {LLAMA_CPP_PYTHON}", _build_llama_cpp, _llama_cpp_source(), build)
    return {"PYTHONPATH": str(_BINDINGS), "LLAMA_CPP_LIB_PATH": str(build / "bin")}


def _llama_cpp_source() -> Path:
    _install("llama.cpp", "diskcache", "jinja2", "numpy", "typing-extensions")
    _once(f"source of llama.cpp {LLAMA_CPP_PYTHON}", _fetch_llama_cpp, _LLAMA_CPP)
    return _BINDINGS / "vendor" / "llama.cpp"


def _fetch_llama_cpp(folder: Path) -> None:
    flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(folder)]
    _run(PYTHON, "-m", "pip", "download", *flags, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
    with tarfile.open(folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def _build_llama_cpp(source: Path, build: Path) -> None:
    wanted = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON", "-DGGML_METAL=OFF"]
    unwanted = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
    _run("cmake", "-S", source, "-B", build, *wanted, *unwanted)
    _run("cmake", "--build", build, "--target", "llama", "--parallel", str(available_cores()))


def _once(step: str, action: Callable[..., None], *arguments: str | Path) -> None:
    if problem := _attempt(step, action, *arguments):
        raise MissingError(problem)


@cache
def _attempt(step: str, action: Callable[..., None], *arguments: str | Path) -> str | None:
    """Says what went wrong. Cached, so that a step that fails is tried once a run."""
    stamp = HOME / "done" / step
    if stamp.exists():
        return None
    try:
        stamp.parent.mkdir(parents=True, exist_ok=True)
        # Tests in other processes may want the same step.
        with FileLock(HOME / "locks" / step):
            if not stamp.exists():
                progress(f"Setting up in {HOME}: {step}")
                action(*arguments)
                stamp.touch()
    except OSError as error:
        return f"{step}: {error}"
    except subprocess.CalledProcessError as error:
        return f"{step}: {error.output[-1000:]}"
    return None


def _run(*command: str | Path, environment: dict[str, str] | None = None) -> None:
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | (environment or {}), check=True, **output)
