import gzip
import json
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.gpu.parts import PARTS, Check
from benchmarks.gpu.profiles import covered
from benchmarks.gpu.running import Run
from benchmarks.gpu.summary import ONE
from tests.support.services import wait_until

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it would run at its full size")


def benchmark(folder, *names):
    command = [sys.executable, "-m", "benchmarks.gpu", *names, "--out", str(folder), "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + "".join(log.read_text() for log in folder.glob("*/log.txt"))
    return json.loads((folder / "results.json").read_text())


@on_a_cpu
def test_a_model_is_measured_and_profiled_at_a_tiny_size(tmp_path):
    results = benchmark(tmp_path, "1b", "1b-profile")
    assert results["1b"]["figures"][ONE] > 0
    assert results["1b-profile"]["figures"]["full-batch-sampled, kernels a step"] > 0
    assert json.loads(gzip.decompress((tmp_path / "1b-profile/batch-1.json.gz").read_bytes()))["traceEvents"]
    assert "at a tiny size" in (tmp_path / "summary.md").read_text()


@on_a_cpu
@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_every_part_runs_at_a_tiny_size(tmp_path, part):
    results = benchmark(tmp_path, part)
    assert [name for name, record in results.items() if record["figures"]] == [check.name for check in PARTS[part]]
    assert ("times |" in (tmp_path / "summary.md").read_text()) == (part in ("first", "large"))


def script(name, code, seconds=60):
    return Check(name, ("-c", code), seconds)


def test_checks_go_on_after_a_failure_and_a_hang_and_keep_what_they_found(tmp_path):
    found = json.dumps({"machine": "this one", "figures": {"before": 1}})
    fails = script("fails", f"open({str(tmp_path / 'fails/figures.json')!r}, 'w').write({found!r}); 1 / 0")
    hangs = script("hangs", "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid); p.wait()", 3)
    run = Run(tmp_path, tmp_path, rounds=1)
    assert not run.part([fails, hangs, script("passes", "")], 100)
    assert not run.part([script("late", "")], 0)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [each["status"].split(",")[0] for each in results.values()] == ["failed", "out of time", "passed", "not run"]
    assert results["fails"]["figures"] == {"before": 1}
    assert "ZeroDivisionError" in (tmp_path / "fails/log.txt").read_text()
    child = int((tmp_path / "hangs/log.txt").read_text())
    wait_until(lambda: not any(each.pid == child and each.status() != "zombie" for each in psutil.process_iter()))


def test_kernels_that_overlap_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
