"""The tables about Tandem alone. Each function takes all the results, and is named after its study."""

import statistics
from itertools import pairwise

from benchmarks.ratios import Ratio
from benchmarks.report.markdown import figure, table
from benchmarks.report.standings import rates_of
from benchmarks.results import Results

# Bytes a weight, and the peak that applies. SmolLM2 is stored in bfloat16; the scales of int8 are not counted.
_ARITHMETIC = {"exact": (2, "float32"), "int8": (1, "int8")}


def machine(results: Results) -> str:
    figures, rows = results["machine"]["figures"], []
    peaks = figures["peaks"]
    for precision, (weight_bytes, peak) in _ARITHMETIC.items():
        for name, work in figures["work_a_token"].items():
            rates = rates_of(results, name, f"tandem-{precision}")
            if not rates or results[name]["processor"] != results["machine"]["processor"]:
                continue
            if "weights" in work:
                limit, unit, a_token, ceiling = "Memory", "GB/s", work["weights"] * weight_bytes, peaks["bytes"]
            else:
                limit, unit, a_token, ceiling = "Arithmetic", "GOP/s", work["operations"], peaks[peak]
            share = Ratio.of([rate * a_token for rate in rates], [ceiling] * len(rates))
            reached = f"{figure(share.median * ceiling / 1e9)} {unit}"
            rows.append([name, f"`{precision}`", limit, reached, share.in_percent])
    return (
        f"Memory is read at {figure(peaks['bytes'] / 1e9)} GB/s. Arithmetic peaks at "
        f"{figure(peaks['float32'] / 1e9)} GOP/s in float32 and {figure(peaks['int8'] / 1e9)} GOP/s in int8.\n\n"
        + table(["Workload", "Precision", "Limit", "Reached", "Share (spread)"], rows)
    )


def mixed(results: Results) -> str:
    figures = results["mixed"]["figures"]
    kept = figures["together"] / figures["apart"]
    rates = [figure(figures["together"]), figure(figures["apart"]), f"{kept:.0%}"]
    latencies = ([name, *map(_milliseconds, times)] for name, times in figures["latency"].items())
    return "\n\n".join(
        [
            table(["Together, tokens/s", "Apart, tokens/s", "Kept"], [rates]),
            f"With {figures['requests']} Poisson arrivals at {figures['arrival_rate']:.2f} a second, "
            f"the server gave {figure(figures['poisson'])} tokens/s.",
            table(["Requests", "First token, p50", "p99", "Between tokens, p50", "p99"], latencies),
        ]
    )


def stall(results: Results) -> str:
    figures = results["stall"]["figures"]
    times = [_milliseconds(figures[key]) for key in ("usual_gap", "longest_gap", "prefill")]
    chunks = f"{figures['chunks']} of {figures['step_tokens']} tokens"
    heading = ["Usual gap", "Longest gap", "The prompt's first token", "Its chunks", "Tokens to each stream meanwhile"]
    return table(heading, [[*times, chunks, f"{figures['tokens_meanwhile']:g}"]])


def hops(results: Results) -> str:
    rows = []
    for name, routes in results["hops"]["figures"].items():
        direct, served = routes["engine"], routes["both hops"]
        ratio = Ratio.of(served, direct)
        rates = [figure(statistics.median(each)) for each in (direct, served)]
        rows.append([name, *rates, f"{ratio}, {ratio.verdict}"])
    return table(["Workload", "Engine alone, tokens/s", "Both hops, tokens/s", "Ratio (spread)"], rows)


def scaling(results: Results) -> str:
    rows = []
    for cases in results["scaling"]["figures"].values():
        for smaller, case in pairwise([None, *cases]):
            memory = f"{case['peak_bytes'] / 1e6:,.0f} ({(case['peak_bytes'] - case['idle_bytes']) / 1e6:+,.0f})"
            cells = [f"{case['requests']:.0f} × {case['prompt_tokens']:,.0f}", figure(case["seconds"]), memory]
            if smaller is None:
                rows.append([*cells, "", "", ""])
                continue
            growth = [case[key] / smaller[key] for key in ("operations", "seconds", "peak_bytes")]
            rows.append([*cells, *(f"{each:.1f}×" for each in growth)])
    heading = ["Requests × prompt", "Seconds", "Peak MB (over idle)", "Arithmetic grew", "Time grew", "Memory grew"]
    return table(heading, rows)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
