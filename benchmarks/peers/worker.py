"""Loads one system, prints its version, then answers each line of JSON, a job, with the job's outcome."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module

from benchmarks.jobs import Job


def main(module: str, model: str, weights: str, threads: str) -> None:
    # Libraries print too, some from C, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    peer = import_module(f"benchmarks.peers.{module}").Runner(model, weights, int(threads))
    print(peer.about, file=replies)
    for line in sys.stdin:
        print(json.dumps(asdict(peer.run(Job(**json.loads(line))))), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
