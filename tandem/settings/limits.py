"""What the engine allows: in one request, of all together, and of its own loop."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class RequestLimits:
    max_sequences: Annotated[int, Option(help="The most beams or returned sequences.", min=1)] = 128
    max_logprobs: Annotated[int, Option(help="The most alternatives in logprobs, for each token.", min=0)] = 100
    max_stop_strings: Annotated[int, Option(help="The most stop strings.", min=0)] = 64
    max_stop_string_bytes: Annotated[int, Option(help="The longest stop string.", min=1)] = 1024
    max_eos_tokens: Annotated[int, Option(help="The most ids in eos_token_id.", min=1)] = 64
    max_listed_tokens: Annotated[int, Option(help="The most ids in bad_words_ids, and in sequence_bias.", min=0)] = (
        65536
    )
    max_constraint_bytes: Annotated[
        int, Option(help="The longest schema, regex, grammar or list of choices.", min=0)
    ] = 262144
    max_plugins: Annotated[int, Option(help="The most logits processors, and stopping criteria.", min=0)] = 16
    max_engine_requests: Annotated[int, Option(help="The most requests running or queued in the engine.", min=1)] = 2048
    max_step_seconds: Annotated[float, Option(help="The engine exits if one step takes longer.", min=1)] = 120
    max_blocked_seconds: Annotated[
        float, Option(help="The engine exits if a step waits this long without computing.", min=1)
    ] = 10
