"""The results file. A workload's record is replaced whole, so that no ratio ever spans two runs."""

import datetime
import json
import platform
import re
from pathlib import Path
from typing import Any

from engine_service.runtime.cores import available_cores

Results = dict[str, dict[str, Any]]


def load(path: Path) -> Results:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, name: str, rounds: int, figures: dict[str, Any]) -> None:
    record = {"processor": processor(), "date": str(datetime.date.today()), "rounds": rounds, "figures": figures}
    path.write_text(json.dumps(load(path) | {name: record}, indent=1) + "\n")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    named = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    name = re.sub(r"\((R|TM)\)", "", named[1]) if named else platform.processor() or platform.machine()
    flags = set(text.split())
    labels = {"avx512f": "AVX-512"} if "avx512f" in flags else {"avx2": "AVX2", "asimd": "NEON"}
    labels |= {"avx512_vnni": "VNNI", "avx512_bf16": "BF16", "amx_int8": "AMX"}
    features = ", ".join(label for flag, label in labels.items() if flag in flags)
    return f"{available_cores()} cores of {name}" + (f" ({features})" if features else "")
