"""What a strategy can yield to have tokens selected from logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor

from engine_service.output.stream import Logprobs, Output
from engine_service.request.branch import Branch
from engine_service.request.forward import Logits, Steps, Work
from engine_service.request.request import Request

# A decoding mode: a generator function that fills the request's outputs.
Strategy = Callable[[Request], Steps[None]]


class Choice(NamedTuple):
    token: int
    # If the request asked for them.
    logprobs: Logprobs | None


class Candidate(NamedTuple):
    # Its branch's score plus its own processed log-probability, summed in float32.
    score: float
    # The position of its branch in the list that was ranked.
    parent: int
    token: int
    logprobs: Logprobs | None


@dataclass(slots=True)
class Choose(Work):
    """Processes the logits, and takes or draws a token for each row. The answer is a list of Choice."""

    request: Request
    branches: list[Branch]
    logits: Logits
    # Rows for each branch: its next position and those after it. Above one only if `request.chooses_ahead`.
    depth: int = 1


@dataclass(slots=True)
class Extend(Work):
    """Runs the model, chooses a token and sends it, until the branch ends and is released. The answer is None.

    It does what a loop of Forward and Choose would, in less of the host's time. A guided request cannot use it.
    """

    request: Request
    branch: Branch
    branches: list[Branch] = field(init=False)
    output: Output = field(init=False)
    depth: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.request.negative is not None:
            raise ValueError("Extend cannot serve a guided request")
        self.branch.set_draft([])
        self.branches, self.output = [self.branch], self.request.output(self.branch.index)

    def take(self, token: int, logprobs: Logprobs | None) -> bool:
        """Returns whether the branch goes on."""
        request = self.request
        if request.criteria:
            (reason,) = request.finish_reasons(self.branches, [token])
        else:
            reason = request.finish_reason(self.branch, token)
        return self.branch.send(self.output, token, logprobs, reason)


@dataclass(slots=True)
class Rank(Work):
    """Finds, or draws, the `count` best continuations of all the branches. The answer is a list of Candidate.

    They come best first, and are fewer if the processors allow no more.
    """

    request: Request
    branches: list[Branch]
    logits: Logits
    scores: list[float]
    count: int
    # Added to these tokens' log-probabilities before the request's own processors.
    bias: Mapping[int, float] | None = None


@dataclass(slots=True)
class Likeliest(Work):
    """The answer is each row's likeliest token and its probability, with no processor applied."""

    logits: Tensor
