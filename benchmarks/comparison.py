"""Runs workloads on several systems, and checks what each produced."""

import statistics
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.checks import WrongOutcomeError, check, shared_tokens, word_error_rate
from benchmarks.jobs import Job, Outcome, Runner
from benchmarks.peers.setup import MissingError
from benchmarks.rounds import alternate, progress
from benchmarks.systems.catalog import System
from benchmarks.systems.process import SystemFailedError
from benchmarks.workloads import Workload, prompt_rate, rate
from tandem_client import TandemError

MISSING, FAILED = "missing", "failed"
REFERENCE = "transformers"
# Enough to meet every shape of the real job: the prompts' and the steps'.
WARM_UP_TOKENS = 8

Entry = dict[str, Any]


def compare(workloads: list[Workload], systems: list[System], rounds: int) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Yields each workload's name, and an entry for each system: its `rates`, or why it is `absent`."""
    for model in dict.fromkeys(workload.model for workload in workloads):
        group = [workload for workload in workloads if workload.model == model]
        with ExitStack() as stack:
            running: dict[str, Runner] = {}
            absent: dict[str, Entry] = {}
            for system in systems:
                if all(system.absence(workload) for workload in group):
                    continue
                progress(f"Starting {system.name} on {model}")
                try:
                    running[system.name] = stack.enter_context(system.start(model))
                except (MissingError, SystemFailedError) as error:
                    absent[system.name] = _absent(system.name, error)
            for workload in group:
                unable = {each.name: {"absent": why} for each in systems if (why := each.absence(workload))}
                able = {name: system for name, system in running.items() if name not in unable}
                yield workload.name, absent | unable | measure(workload, able, rounds)


def measure(
    workload: Workload, systems: Mapping[str, Runner], rounds: int, reference: str = REFERENCE
) -> dict[str, Entry]:
    """`reference` names the system whose tokens the others' are compared with."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in systems}
    failed: dict[str, Entry] = {}
    with tempfile.TemporaryDirectory() as folder:
        warm_up = workload.job("warm-up", Path(folder))
        jobs = [warm_up if warm_up.clips else replace(warm_up, new_tokens=WARM_UP_TOKENS)]
        jobs += [workload.job(str(number), Path(folder)) for number in range(rounds)]
        touches = [workload.touch(str(number), Path(folder)) for number in range(len(jobs))]
        for number, name in alternate(list(systems), len(jobs)):
            if name in failed:
                continue
            try:
                # A virtual machine may have taken the pages of a system that was stopped.
                systems[name].run(touches[number])
                outcome = systems[name].run(jobs[number])
                check(jobs[number], outcome)
            except (WrongOutcomeError, SystemFailedError, TandemError) as error:
                failed[name] = _absent(name, error)
                continue
            if number:
                outcomes[name].append(outcome)
                figure = f"{rate(jobs[number], outcome):8.1f} {workload.unit}"
                if workload.stream:
                    figure += f"{prompt_rate(jobs[number], outcome):8.1f} prompt tokens/s"
                progress(f"{workload.name} {number}/{rounds}  {name:20}{figure}  ({outcome.seconds:.2f} s)")
    wanted = None if reference in failed else outcomes.get(reference)
    return {
        name: failed.get(name) or {"about": system.about, **_figures(jobs[1:], outcomes[name], wanted)}
        for name, system in systems.items()
    }


def _figures(jobs: list[Job], outcomes: list[Outcome], reference: list[Outcome] | None) -> Entry:
    pairs = list(zip(jobs, outcomes, strict=True))
    entry: Entry = {"rates": [rate(job, outcome) for job, outcome in pairs]}
    if jobs[0].stream:
        entry["prompt_rates"] = [prompt_rate(job, outcome) for job, outcome in pairs]
    if outcomes[0].flash_attention:
        entry["flash_attention"] = outcomes[0].flash_attention
    if jobs[0].clips:
        entry["word_errors"] = statistics.mean(word_error_rate(job.scripts, got.transcripts) for job, got in pairs)
    elif reference:
        entry["shared_tokens"] = statistics.mean(
            shared_tokens(wanted.token_ids, got.token_ids) for wanted, got in zip(reference, outcomes, strict=True)
        )
    return entry


def _absent(name: str, error: Exception) -> Entry:
    state = MISSING if isinstance(error, MissingError) else FAILED
    progress(f"{name}: {state}: {error}")
    return {"absent": state}
