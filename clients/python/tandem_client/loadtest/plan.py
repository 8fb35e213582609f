"""What a load test sends, and how fast."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tandem_client.client import DEFAULT_TARGET
from tandem_client.connection import Security

MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False, "num_beams": 1},
    "sample": {"do_sample": True, "num_beams": 1, "temperature": 0.8, "top_p": 0.95},
    "beam": {"do_sample": False, "num_beams": 4},
    "guidance": {"do_sample": False, "num_beams": 1, "guidance_scale": 1.5, "negative_prompt": "Write badly."},
    "lookup": {"do_sample": False, "num_beams": 1, "prompt_lookup_num_tokens": 5},
    "assisted": {"do_sample": False, "num_beams": 1, "use_assistant": True},
}
_OBJECTIVES = ("slo_first_token", "slo_inter_token", "slo_total")
_POSITIVE = ("concurrency", "rate", "requests", "duration", "max_new_tokens", "timeout", "sweep_steps", *_OBJECTIVES)
_MAX_PROMPT_TOKENS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each field is the flag of `tandem loadtest` of the same name. Times are in seconds."""

    # HOST:PORT for gRPC, or the base URL of an OpenAI-compatible server.
    target: str = DEFAULT_TARGET
    model: str | None = None
    security: Security = field(default_factory=Security, repr=False)
    timeout: float = 300.0

    concurrency: int | None = None
    rate: float | None = None
    requests: int | None = None
    duration: float | None = None
    warmup: int = 2
    sweep: bool = False
    sweep_steps: int = 8
    slo_first_token: float | None = None
    slo_inter_token: float | None = None
    slo_total: float | None = None

    prompts: Sequence[str] | None = None
    # The shortest and the longest synthetic prompt. Default: 128.
    prompt_tokens: tuple[int, int] | None = None
    chat: bool = False
    max_new_tokens: int = 64
    ignore_eos: bool = False
    mix: Mapping[str, float] = field(default_factory=lambda: {"greedy": 1.0})
    # Default: a new one each run, so that no run finds the last one's prompts in a cache.
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number; got {value}")
        if self.warmup < 0:
            raise ValueError(f"warmup must be 0 or more; got {self.warmup}")
        for one, other in (("concurrency", "rate"), ("requests", "duration"), ("prompts", "prompt_tokens")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"{one} and {other} cannot be combined; choose one")
        if self.sweep and self.concurrency is not None:
            raise ValueError("sweep varies the rate, so it cannot be combined with concurrency")
        if self.sweep and not self.objectives:
            raise ValueError(f"sweep needs a latency objective: {', '.join(_OBJECTIVES)}")
        if self.prompts is not None and (isinstance(self.prompts, str) or not self.prompts):
            raise ValueError("prompts must be a list of at least one text")
        if self.prompt_tokens and not 0 < self.prompt_tokens[0] <= self.prompt_tokens[1] <= _MAX_PROMPT_TOKENS:
            raise ValueError(f"prompt_tokens must rise, from 1 to {_MAX_PROMPT_TOKENS}; got {self.prompt_tokens}")
        if not self.mix or any(mode not in MODES or not 0 < share < math.inf for mode, share in self.mix.items()):
            raise ValueError(f"mix must give positive weights to some of {', '.join(MODES)}; got {dict(self.mix)}")

    @property
    def objectives(self) -> dict[str, float]:
        return {name.removeprefix("slo_"): limit for name in _OBJECTIVES if (limit := getattr(self, name))}
