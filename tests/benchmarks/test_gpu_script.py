import json
import subprocess
import sys


def test_the_gpu_script_runs_at_a_tiny_size():
    flags = ["--no-tests", "--shapes", "tiny", "--batches", "3", "--rounds", "1"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *_, single, batch = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert (single["batch"], "bandwidth_share" in single) == (1, True)
    assert [type(batch[system]) for system in ("tandem", "static", "continuous")] == [float] * 3
