import json
import subprocess
import sys


def test_the_gpu_script_runs_at_a_tiny_size():
    flags = ["--no-tests", "--shapes", "tiny", "--batches", "3", "--rounds", "1"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    _, single, batch = (line for line in lines if line.get("weights") == "floats")
    assert (single["batch"], "bandwidth_share" in single) == (1, True)
    assert [type(batch[system]) for system in ("tandem", "static", "continuous")] == [float] * 3
    assert (lines[-1]["weights"], lines[-1]["batch"], type(lines[-1]["tandem"])) == ("gptq", 3, float)
