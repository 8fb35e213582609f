"""The tables about Tandem alone. Each function takes all the results, and is named after its study."""

import statistics
from itertools import pairwise

from benchmarks.report.markdown import figure, table, verdict
from benchmarks.report.standings import median_rate
from benchmarks.results import Results

MEMORY_SHARE_TARGET, MIXED_TARGET, HOPS_TARGET = 0.75, 0.85, 0.05
# Bytes a weight, and the peak that applies. SmolLM2 is stored in bfloat16; the scales of int8 are not counted.
_ARITHMETIC = {"exact": (2, "float32"), "int8": (1, "int8")}


def machine(results: Results) -> str:
    figures, rows = results["machine"]["figures"], []
    peaks = figures["peaks"]
    for precision, (weight_bytes, peak) in _ARITHMETIC.items():
        for name, work in figures["work_a_token"].items():
            rate = median_rate(results, name, f"tandem-{precision}")
            if not rate or results[name]["processor"] != results["machine"]["processor"]:
                continue
            if "weights" in work:
                limit, unit, reached, ceiling = "Memory", "GB/s", rate * work["weights"] * weight_bytes, peaks["bytes"]
            else:
                limit, unit, reached, ceiling = "Arithmetic", "GOP/s", rate * work["operations"], peaks[peak]
            share = reached / ceiling
            has_target = precision == "exact" and "weights" in work
            target = f"{MEMORY_SHARE_TARGET:.0%}, {verdict(share >= MEMORY_SHARE_TARGET)}" if has_target else "none"
            rows.append([name, f"`{precision}`", limit, f"{figure(reached / 1e9)} {unit}", f"{share:.0%}", target])
    return (
        f"Memory is read at {figure(peaks['bytes'] / 1e9)} GB/s. Arithmetic peaks at "
        f"{figure(peaks['float32'] / 1e9)} GOP/s in float32 and {figure(peaks['int8'] / 1e9)} GOP/s in int8.\n\n"
        + table(["Workload", "Precision", "Limit", "Reached", "Share", "Target"], rows)
    )


def mixed(results: Results) -> str:
    figures = results["mixed"]["figures"]
    kept = figures["together"] / figures["apart"]
    rates = [figure(figures["together"]), figure(figures["apart"]), f"{kept:.0%}"]
    latencies = ([name, *map(_milliseconds, times)] for name, times in figures["latency"].items())
    return "\n\n".join(
        [
            table(
                ["Together, tokens/s", "Apart, tokens/s", "Kept", "Target"],
                [[*rates, f"{MIXED_TARGET:.0%}, {verdict(kept >= MIXED_TARGET)}"]],
            ),
            f"With {figures['requests']} Poisson arrivals at {figures['arrival_rate']:.2f} a second, "
            f"the server gave {figure(figures['poisson'])} tokens/s.",
            table(["Requests", "First token, p50", "p99", "Between tokens, p50", "p99"], latencies),
        ]
    )


def stall(results: Results) -> str:
    figures = results["stall"]["figures"]
    chunks, meanwhile = figures["chunks"], figures["tokens_meanwhile"]
    times = [_milliseconds(figures[key]) for key in ("usual_gap", "longest_gap", "prefill")]
    target = f"One for each of {chunks} chunks of {figures['step_tokens']}, {verdict(meanwhile >= chunks)}"
    heading = ["Usual gap", "Longest gap", "The prompt's first token", "Tokens to each stream meanwhile", "Target"]
    return table(heading, [[*times, f"{meanwhile:g}", target]])


def hops(results: Results) -> str:
    rows = []
    for name, routes in results["hops"]["figures"].items():
        direct, served = statistics.median(routes["engine"]), statistics.median(routes["both hops"])
        cost = 1 - served / direct
        target = f"Under {HOPS_TARGET:.0%}, {verdict(cost < HOPS_TARGET)}"
        rows.append([name, figure(direct), figure(served), f"{cost:.1%}", target])
    return table(["Workload", "Engine alone, tokens/s", "Both hops, tokens/s", "Cost", "Target"], rows)


def scaling(results: Results) -> str:
    rows = []
    for cases in results["scaling"]["figures"].values():
        for smaller, case in pairwise([None, *cases]):
            memory = f"{case['peak_bytes'] / 1e6:,.0f} ({(case['peak_bytes'] - case['idle_bytes']) / 1e6:+,.0f})"
            cells = [f"{case['requests']:.0f} × {case['prompt_tokens']:,.0f}", figure(case["seconds"]), memory]
            if smaller is None:
                rows.append([*cells, "", "", "", ""])
                continue
            growth = [case[key] / smaller[key] for key in ("operations", "seconds", "peak_bytes")]
            rows.append([*cells, *(f"{each:.1f}×" for each in growth), verdict(max(growth[1:]) <= growth[0])])
    heading = ["Requests × prompt", "Seconds", "Peak MB (over idle)", "Arithmetic grew", "Time grew", "Memory grew"]
    return table([*heading, "Target"], rows)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
