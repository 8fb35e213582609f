"""The oracle itself: it rejects each kind of wrong answer, and counts what it excuses."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tandem_client import FinishReason
from tests.support import excuses
from tests.support.oracle import ROUNDING, Oracle, assert_equal_to_rounding

PROMPT = [40, 41, 42, 270, 43, 44]
SAMPLES = {"do_sample": True, "seed": 3, "num_return_sequences": 2, "max_new_tokens": 6, "min_new_tokens": 6}
BEAMS = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture(autouse=True)
def tally(monkeypatch):
    """These cases are not the run's."""
    monkeypatch.setattr(excuses, "TALLY", excuses.Tally())
    return excuses.TALLY


@pytest.mark.parametrize("options", [SAMPLES, BEAMS])
@pytest.mark.parametrize(
    ("field", "spoil", "complaint"),
    [
        ("token_ids", lambda ids: [*ids[:-1], ids[-1] ^ 1], "tokens"),
        ("token_ids", lambda ids: ids[:-1], "tokens"),
        ("text", lambda text: text + " ", "text"),
        ("text", lambda text: text[1:], "text"),
        ("finish_reason", lambda _: FinishReason.EOS, "finish reason"),
        ("finish_reason", lambda _: None, "finish reason"),
        ("score", lambda score: (score or 0) - 0.05, "score"),
    ],
)
def test_a_fault_in_the_last_row_is_rejected(llama, oracle, options, field, spoil, complaint):
    result = llama.generate(PROMPT, **options)
    oracle.check(result, PROMPT, **options)
    setattr(result.outputs[-1], field, spoil(getattr(result.outputs[-1], field)))
    with pytest.raises(AssertionError, match=f"^{complaint}: "):
        oracle.check(result, PROMPT, **options)


def test_a_missing_row_is_rejected(llama, oracle):
    result = llama.generate(PROMPT, **BEAMS)
    result.outputs.pop()
    with pytest.raises(AssertionError, match=r"^tokens: "):
        oracle.check(result, PROMPT, **BEAMS)


def test_each_reason_and_the_text_that_goes_with_it(llama, oracle):
    the, fox = (oracle.tokenizer.encode(word)[0] for word in ("t", "x"))
    forced = {"sequence_bias": [[[PROMPT[-1], the], 99.0], [[the, fox], 99.0]], "max_new_tokens": 2}
    for options, text, reason in [
        ({}, "tx", "length"),
        ({"stop_strings": "x"}, "t", "stop_string"),
        ({"stop_strings": ["x", "tx"], "include_stop_string": True}, "tx", "stop_string"),
        ({"stop_strings": "x", "eos_token_id": fox}, "t", "eos"),
    ]:
        assert oracle.generate(PROMPT, **forced, **options).rows == [([the, fox], text, reason, None)]
        oracle.check(llama.generate(PROMPT, **forced, **options), PROMPT, **forced, **options)


def test_a_large_row_hides_no_error_in_a_small_one():
    theirs = torch.tensor([[1000.0, 0.0], [1.0, 0.0]])
    assert_equal_to_rounding(theirs + torch.tensor([[500.0], [0.5]]) * ROUNDING, theirs)
    with pytest.raises(AssertionError, match="logits differ"):
        assert_equal_to_rounding(theirs + 2 * ROUNDING, theirs)


def test_only_a_difference_within_rounding_is_excused_and_it_is_counted(llama, tiny, tally):
    oracle = Oracle(tiny("llama"))
    logits = oracle.logits(PROMPT)[-1]
    (best, second), (first_token, second_token) = (part.tolist() for part in logits.topk(2))
    rounding = ROUNDING * logits.abs().max().item()
    # The bias leaves the second token just behind, and the oracle's error then puts it ahead.
    options = {"max_new_tokens": 1, "sequence_bias": [[[second_token], best - second - rounding / 4]]}
    result = llama.generate(PROMPT, **options)
    assert result.token_ids == [first_token]

    def check_with_error(size):
        error = size * torch.nn.functional.one_hot(torch.tensor(second_token), len(logits))
        with oracle.model.lm_head.register_forward_hook(lambda _module, _inputs, output: output + error):
            oracle.check(result, PROMPT, **options)

    check_with_error(0)
    assert (tally.cases, len(tally.excused)) == (1, 0)
    check_with_error(rounding / 2)
    assert (tally.cases, len(tally.excused)) == (2, 1)
    with pytest.raises(AssertionError, match="logits differ"):
        check_with_error(rounding * 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("cases", "status"), [(100, pytest.ExitCode.OK), (99, pytest.ExitCode.TESTS_FAILED)])
def test_a_run_fails_if_over_one_case_in_a_hundred_is_excused(tmp_path, workers, cases, status):
    (tmp_path / "test_run.py").write_text(
        "import pytest\n"
        "from tests.support.excuses import TALLY\n"
        f"@pytest.mark.parametrize('case', range({cases}))\n"
        "def test_case(case):\n"
        "    TALLY.add(excused=case == 0)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--disable-plugin-autoload", tmp_path]
    command += ["-p", "xdist", f"--numprocesses={workers}"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == status, run.stdout
    assert f"The oracle excused 1 of {cases} cases" in run.stdout
