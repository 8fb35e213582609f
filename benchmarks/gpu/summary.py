"""The results as Markdown."""

from typing import Any

ONE, MANY = "batch 1, tokens/s", "a full batch, tokens/s"
# Each compares a figure of one check with the same figure of another.
_RATIOS = {
    "8B in 4 bits against bfloat16, batch 1": ("8b-4bit", "8b", ONE),
    "--deterministic against the default, 1B, batch 1": ("1b-deterministic", "1b", ONE),
    "--deterministic against the default, 1B, a full batch": ("1b-deterministic", "1b", MANY),
    "--deterministic against the default, 8B, batch 1": ("8b-deterministic", "8b", ONE),
    "--deterministic against the default, 8B, a full batch": ("8b-deterministic", "8b", MANY),
}


def summary(results: dict[str, dict[str, Any]]) -> str:
    lines = ["| Check | Figure | Value |", "|---|---|---|"]
    for name, record in results.items():
        lines.append(f"| **{name}** | {record['status']} | {record['seconds']} s |")
        lines += [f"| | {label} | {value} |" for label, value in record.get("figures", {}).items()]
    for label, (*names, figure) in _RATIOS.items():
        one, other = (results.get(name, {}) for name in names)
        ours, theirs = (each.get("figures", {}).get(figure) for each in (one, other))
        if ours and theirs and one["machine"] == other["machine"]:
            lines.append(f"| **Speed** | {label} | {ours / theirs:.2f} times |")
    machines = dict.fromkeys(record["machine"] for record in results.values() if "machine" in record)
    return "\n".join([*lines, "", *(f"Measured on {machine}." for machine in machines), ""])
