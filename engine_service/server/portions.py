"""Cuts a request's reports into portions, so that writing very many logprobs never holds up the event loop."""

from collections.abc import Iterator
from dataclasses import replace

from engine_service.loop.task import Report
from engine_service.output.stream import Delta
from engine_service.server.responses import estimate_bytes

PORTION_BYTES = 2**19
_TOKENS_AT_ONCE = 128


def first_portion(reports: list[Report]) -> tuple[list[Report], list[Report]]:
    """Those to write now, and the rest."""
    size, taken = 0, list[Report]()
    for place, report in enumerate(reports):
        parts = _parts(report) if estimate_bytes(report) > PORTION_BYTES else iter([report])
        for part in parts:
            taken.append(part)
            if (size := size + estimate_bytes(part)) >= PORTION_BYTES:
                return taken, [*parts, *reports[place + 1 :]]
    return taken, []


def _parts(report: Report) -> Iterator[Report]:
    """An output's text comes with its last part, and the summary with the last of all."""
    scored, step = report.prompt_logprobs, _TOKENS_AT_ONCE
    for at in range(0, len(scored), step):
        yield Report(report.submission, [], scored[at : at + step])
    for delta in report.deltas:
        last = (len(delta.logprobs) - 1) // step * step if delta.logprobs else 0
        for at in range(0, last, step):
            part = Delta(delta.index, delta.tokens[at : at + step], logprobs=delta.logprobs[at : at + step])
            yield Report(report.submission, [part], [])
        yield Report(
            report.submission, [replace(delta, tokens=delta.tokens[last:], logprobs=delta.logprobs[last:])], []
        )
    if report.summary is not None:
        yield report._replace(deltas=[], prompt_logprobs=[])
