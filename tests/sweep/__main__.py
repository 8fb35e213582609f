"""Tries transformers' generative model types, and writes their outcomes into docs/models.md."""

import argparse
import fnmatch
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.sweep.shrinking import MODEL_TYPES
from tests.sweep.table import read_table, write_table
from tests.sweep.trial import FAULT, try_type

parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
parser.add_argument("patterns", nargs="*", default=["*"], help="model types, such as llama or 'qwen*'; default: all")
parser.add_argument("--jobs", type=int, default=1, help="how many to try at once")
arguments = parser.parse_args()
if unknown := [pattern for pattern in arguments.patterns if not fnmatch.filter(MODEL_TYPES, pattern)]:
    parser.error(f"no model type matches {', '.join(unknown)}")

chosen = sorted({each for pattern in arguments.patterns for each in fnmatch.filter(MODEL_TYPES, pattern)})
outcomes, faults = {}, []
with ThreadPoolExecutor(arguments.jobs) as threads:
    for model_type, verdict in zip(chosen, threads.map(try_type, chosen), strict=True):
        print(f"{model_type}: {verdict.outcome}" + (f" ({verdict.detail})" if verdict.detail else ""), flush=True)
        if verdict.outcome == FAULT:
            faults.append(model_type)
        else:
            outcomes[model_type] = verdict.outcome
known = read_table() | outcomes
write_table({each: known[each] for each in MODEL_TYPES if each in known and each not in faults})
if faults:
    sys.exit(f"Neither equal nor refused, and so left out of the table: {', '.join(faults)}")
