"""Groups a command's flags under headings in --help."""

import re
from typing import Any

from typer.core import TyperCommand

# Headings in the order shown, each with a pattern of its flags' names. A flag goes under the first that matches it.
_SERVICE = {
    "Listening": "host|port|http_port|drain_seconds|preprocessors|cors_origin",
    "Model": "served_name|flags_for|adapter.*|revision|tokenizer|assistant_model|plugin|trust_remote_code",
    "Chat": "chat_template|tool_call_format|reasoning_format",
    "Computing": "device|precision|threads|tensor_parallel|eager|deterministic|step_tokens",
    "Caches": ".*cache.*|offload_tokens|kv_bits",
    "Reaching engines": "engine.*|resolve_seconds|max_moves",
    "Keys and TLS": "api_key.*|tls.*",
    "Metrics, traces and logs": "metrics_.*|otlp_.*|log_.*",
    "Limits": "max_.*|batch_concurrency",
}
_CONNECTION = {"Connection": "target|timeout|api_key.*|tls.*"}
_CALL = {
    "Prompt": "model|chat|system|image|audio|video",
    "Reasoning": ".*reasoning.*",
    "Decoding": "max_new_tokens|do_sample|temperature|top_.|seed|num_.*|repetition_penalty|.*_language|stop|option",
}
_LOAD_TEST = {
    "Load": "concurrency|rate|requests|duration|warmup|sweep.*|seed",
    "Objectives": "slo_.*",
    "Requests": "model|chat|prompts|encoding|prompt_tokens|mix|max_new_tokens|ignore_eos",
}
_BATCH = {
    "Lines": "model|chat|system|keep|encoding",
    "Reasoning": _CALL["Reasoning"],
    "Decoding": _CALL["Decoding"],
    "Running": "launch.*|concurrency|wait_seconds|retry_failed",
}
_HEADINGS = dict.fromkeys(("serve", "engine", "preprocess"), _SERVICE)
_HEADINGS |= {"info": {"Model": "model"} | _CONNECTION}
_HEADINGS |= {"loadtest": _LOAD_TEST | _CONNECTION, "batch": _BATCH | _CONNECTION}
_OTHERS = "Other options"


class GroupedCommand(TyperCommand):
    """Plain sections, because typer's own panels cut long flags short on a narrow terminal."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        patterns = _HEADINGS.get(self.name or "", _CALL | _CONNECTION)
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *patterns, _OTHERS)}
        for parameter in self.get_params(ctx):
            matches = (heading for heading, pattern in patterns.items() if re.fullmatch(pattern, parameter.name or ""))
            heading = "Arguments" if parameter.param_type_name == "argument" else next(matches, _OTHERS)
            if record := parameter.get_help_record(ctx):
                sections[heading].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
