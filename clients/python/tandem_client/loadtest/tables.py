"""A report as tables of text, for the terminal and the page alike."""

from tandem_client.loadtest.results import LATENCIES, Report

Rows = list[list[str]]


def tables(report: Report) -> dict[str, Rows]:
    """By title. The first row of each is its header."""
    stage = report.main
    objectives = ", ".join(f"{label(name)} {limit * 1000:g} ms" for name, limit in report.objectives.items())
    result = {
        "Throughput": [
            ["Figure", "Value"],
            ["Load", f"{stage.rate:.3g} requests/s" if stage.rate else f"{stage.concurrency} at once"],
            ["Completed", f"{stage.completed} in {stage.seconds:.2f} s"],
            ["Failed", str(stage.failed)],
            ["Requests/s", f"{stage.requests_per_second:,.2f}"],
            ["Goodput, requests/s", f"{stage.goodput:,.2f}"],
            ["Objective", objectives or "none"],
            ["Output tokens/s", f"{stage.output_tokens_per_second:,.1f}"],
            ["Output tokens", f"{stage.output_tokens:,}"],
            ["Prompt tokens", f"{stage.prompt_tokens:,} ({stage.cached_tokens:,} cached)"],
        ],
        "Latency, ms": [["Time", "p50", "p90", "p99", "max"]],
    }
    for name in LATENCIES:
        times = getattr(stage, name)
        cells = [f"{getattr(times, key) * 1000:,.1f}" if times else "-" for key in ("p50", "p90", "p99", "max")]
        result["Latency, ms"].append([label(name), *cells])
    if stage.failures:
        rows = [[status, str(count), stage.errors[status]] for status, count in stage.failures.items()]
        result["Failures"] = [["Status", "Requests", "First message"], *rows]
    if report.settings["sweep"]:
        result[f"Sweep: {_verdict(report)}"] = [["Offered/s", "Goodput/s", "Tokens/s", "Failed", "Objective"]] + [
            [
                *(f"{value:,.2f}" for value in (each.rate or 0, each.goodput, each.output_tokens_per_second)),
                str(each.failed),
                "met" if each.within_objective else "missed",
            ]
            for each in sorted(report.stages, key=lambda each: each.rate or 0)
        ]
    return result


def label(name: str) -> str:
    return {"first_token": "First token", "inter_token": "Inter-token", "total": "Total"}[name]


def _verdict(report: Report) -> str:
    if report.best_rate is None:
        return "no rate met the objective"
    if all(stage.within_objective for stage in report.stages):
        return f"every rate met the objective, up to {report.best_rate:.3g}/s"
    return f"the highest rate within the objective is {report.best_rate:.3g}/s"
