"""The workloads on GGUF files, with llama.cpp built and a small model in place of the large ones."""

from dataclasses import replace

import pytest

from benchmarks import families, real_sizes
from benchmarks.peers import setup
from benchmarks.studies import distance
from benchmarks.workloads import FAMILY_WORKLOADS, FILE_WORKLOADS, SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_both_systems_do_the_same_work_on_the_same_file():
    small = {"model": SMOLLM, "requests": 2, "prompt_tokens": 48, "new_tokens": 12}
    figures = real_sizes.measure(replace(FILE_WORKLOADS["360m-long-f16"], **small), rounds=2)
    assert figures["Tandem"]["shared_tokens"] == 1
    assert len(figures["Tandem"]["prompt_rates"]) == len(figures["llama.cpp"]["rates"]) == 2
    # 30 layers of keys and values, 192 wide, in float32.
    assert figures["memory"]["cache"] == 2 * 54 * 30 * 2 * 192 * 4


def test_llama_cpp_scores_the_same_tokens_as_tandem():
    figures = distance.distances(SMOLLM, "F16")
    # One place apart, the logprobs would differ by whole nats.
    assert 0 < figures["flash_off"] < 0.02 and 0 < figures["flash_on"] < 0.02


def test_an_unknown_kind_of_file_is_named():
    with pytest.raises(setup.MissingError, match="no kind of file named Q9_Z"):
        setup.gguf_file(SMOLLM, "Q9_Z")


@pytest.mark.parametrize(("name", "gigabytes"), [("hybrid", 0.52), ("mixture", 0.34)])
def test_every_system_runs_the_random_models(name, gigabytes):
    small = {"requests": 2, "prompt_tokens": 24, "new_tokens": 8}
    figures = families.measure(replace(FAMILY_WORKLOADS[name], **small), rounds=1)
    assert all(figures[system]["rates"] for system in ("Tandem", "llama.cpp", "transformers"))
    assert figures["memory"]["active"] / 1e9 == pytest.approx(gigabytes, abs=0.01)
