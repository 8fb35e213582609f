"""Runs checks within their time, and keeps what each found even if it fails later."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu.parts import Check
from benchmarks.gpu.summary import summary
from benchmarks.rounds import progress
from benchmarks.systems.process import REPOSITORY


@dataclass(frozen=True)
class Run:
    folder: Path
    models: Path
    rounds: int

    def part(self, checks: list[Check], seconds: float) -> bool:
        """Returns whether all passed."""
        deadline, passed = time.monotonic() + seconds, True
        for check in checks:
            record = self._check(check, min(check.seconds, deadline - time.monotonic()))
            progress(f"{check.name}: {record['status']} ({record['seconds']} s)")
            self._save(check.name, record)
            passed &= record["status"] == "passed"
        return passed

    def _check(self, check: Check, seconds: float) -> dict[str, Any]:
        folder, started = self.folder / check.name, time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        figures = folder / "figures.json"
        figures.write_text("{}")
        status = self._process(check, folder, seconds) if seconds > 0 else "not run, as its part ran out of time"
        return {"status": status, "seconds": round(time.monotonic() - started), **json.loads(figures.read_text())}

    def _process(self, check: Check, folder: Path, seconds: float) -> str:
        bench = json.dumps({"folder": str(folder), "models": str(self.models), "rounds": self.rounds})
        environment = os.environ | {"TANDEM_GPU_BENCH": bench, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        with (folder / "log.txt").open("w") as log:
            command = [sys.executable, *check.command]
            process = subprocess.Popen(command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log)
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            _end_with_its_children(process)

    def _save(self, name: str, record: dict[str, Any]) -> None:
        """The checks of earlier runs stay."""
        path = self.folder / "results.json"
        results = (json.loads(path.read_text()) if path.exists() else {}) | {name: record}
        path.write_text(json.dumps(results, indent=1) + "\n")
        (self.folder / "summary.md").write_text(summary(results))


def _end_with_its_children(process: subprocess.Popen[bytes]) -> None:
    """An engine that was left behind would keep the GPU's memory from the next check."""
    if process.poll() is None:
        own = psutil.Process(process.pid)
        for each in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
