"""What runs, most informative first. A check is a process of its own, so that a fault of the GPU ends only that."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    # The arguments of `python`.
    command: tuple[str, ...]
    # So that one that hangs leaves time for the rest of its part.
    seconds: float = 240


def _measured(name: str, *arguments: str) -> Check:
    return Check(name, ("-m", "benchmarks.gpu.measure", *arguments))


def _tests(name: str, *arguments: str, seconds: float = 240) -> Check:
    return Check(name, ("-m", "benchmarks.gpu.measure", "tests", *arguments), seconds)


_ENGINE = "tests/engine_service"
_ON_GPU = f"{_ENGINE}/test_on_gpu.py"
_PARITY = f"{_ON_GPU}::test_float32_gives_the_tokens_of_generate"
# It reads the GPU's free memory, which the engines of other tests would change meanwhile.
_MEMORY = f"{_ON_GPU}::test_dynamic_memory_is_taken_and_given_back_at_one_address"
_ONE_PROCESS = ("-n", "0")

PARTS: dict[str, list[Check]] = {
    "first": [
        _tests("llama-parity", f"{_PARITY}[llama]", *_ONE_PROCESS, seconds=120),
        _measured("1b", "serve", "1b"),
        _measured("1b-profile", "profile", "1b"),
        _measured("1b-deterministic", "serve", "1b", "deterministic"),
    ],
    "kernels": [
        _tests("kernel-tests", f"{_ENGINE}/kernels", f"{_ENGINE}/device", "-k", "triton", "-m", "slow or not slow"),
        _tests("memory-test", _MEMORY, *_ONE_PROCESS, seconds=60),
        _tests(
            "engine-tests",
            *(_ON_GPU, f"{_ENGINE}/weights/schemes/test_serving.py::test_on_a_gpu"),
            *("--deselect", _PARITY, "--deselect", _MEMORY),
        ),
    ],
    "parity": [_tests("family-parity", _PARITY, seconds=450)],
    "large": [
        _measured("8b", "serve", "8b"),
        _measured("8b-4bit", "serve", "8b-4bit"),
        _measured("8b-deterministic", "serve", "8b", "deterministic"),
    ],
    "peers": [_measured("continuous-batching", "batching", "1b"), _measured("beams", "beams", "1b")],
    "tuning": [
        _measured("attention", "attention"),
        _measured("8b-4bit-profile", "profile", "8b-4bit"),
        _measured("1b-deterministic-profile", "profile", "1b", "deterministic"),
    ],
}
