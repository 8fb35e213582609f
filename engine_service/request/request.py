"""A request, as its strategy sees it."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.cache.prompt import Prompt
from engine_service.cache.scored import ScoredBlocks
from engine_service.cache.sequence_set import SequenceSet
from engine_service.options.options import Options, OutputOptions
from engine_service.options.resolve import Lengths
from engine_service.output.stream import Delta, FinishReason, Logprobs, Output, TextStream
from engine_service.request.branch import Branch
from engine_service.request.draws import Draws, TorchDraws
from engine_service.request.forward import Forward, Logits, Steps
from engine_service.request.grammar import Grammar
from engine_service.request.rules import Rules
from engine_service.request.scoring import Scoring
from tandem.vocabulary import Vocabulary

# The call signatures of transformers: (input_ids, scores) gives new scores, or whether each row is done.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
StoppingCriterion = Callable[[Tensor, Tensor | None], Tensor | bool]


@dataclass
class Host:
    """What strategies may know of the engine that hosts them."""

    lane: Lane
    vocabulary: Vocabulary
    vocab_size: int
    device: torch.device
    # What one more row adds to a step, as a share of a step with none.
    row_cost: float
    draft_lane: Lane | None = None
    # Of a draft model's step, as a share of the main model's.
    draft_cost: float = 0.0
    draft_reads_media: bool = False
    # How many sequences the last main step ran.
    load: int = 1
    scored: ScoredBlocks = field(default_factory=ScoredBlocks)


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(eq=False)
class Request:
    host: Host
    prompt: Prompt
    options: Options
    output_options: OutputOptions
    lengths: Lengths
    draws: Draws
    negative: Prompt | None = None
    grammar: Grammar | None = None
    # Run where transformers runs prefix_allowed_tokens_fn, and where it runs a caller's processors.
    early_processors: list[LogitsProcessor] = field(default_factory=list)
    processors: list[LogitsProcessor] = field(default_factory=list)
    criteria: list[StoppingCriterion] = field(default_factory=list)
    sequences: SequenceSet = field(default_factory=SequenceSet)
    usage: Usage = field(default_factory=Usage)
    arrived_at: float = field(default_factory=time.monotonic)

    outputs: dict[int, Output] = field(default_factory=dict, init=False)
    unsent: dict[int, Delta] = field(default_factory=dict, init=False)
    unsent_prompt_logprobs: list[Logprobs] = field(default_factory=list, init=False)

    @cached_property
    def prompt_ids(self) -> list[int]:
        """What transformers' `input_ids` begin with: nothing, for a prompt of embeddings."""
        return self.prompt.tokens if self.prompt.has_ids else []

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.options, self.lengths, self.prompt, self.host.vocabulary.pieces)

    @cached_property
    def edits_scores(self) -> bool:
        """Whether any processor runs before the sampling ones."""
        return bool(self.rules.are_active or self.grammar or self.early_processors or self.processors)

    @cached_property
    def takes_likeliest(self) -> bool:
        """Whether choosing is no more than finding the highest logit."""
        options = self.options
        is_changed = self.edits_scores or options.samples or options.renormalize_logits or self.negative is not None
        return not is_changed and self.output_options.logprobs is None

    @cached_property
    def edits_in_place(self) -> bool:
        """Whether it edits scores, and has no use for the logits as the model gave them."""
        shown = self.output_options
        return self.edits_scores and (shown.logprobs is None or shown.processed_logprobs)

    @cached_property
    def chooses_ahead(self) -> bool:
        """Whether a position's token can be chosen without knowing those before it."""
        return not self.edits_scores and not (self.options.samples and isinstance(self.draws, TorchDraws))

    @cached_property
    def _stops(self) -> list[bytes]:
        return [stop.encode() for stop in self.options.stop_strings]

    def derive(self, **changes: object) -> "Request":
        """A request with its own outputs, for a strategy that delegates to another. The caller sees none of them."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def output(self, index: int) -> Output:
        if index not in self.outputs:
            self.outputs[index] = Output(index, self.text_stream(), self.unsent)
        return self.outputs[index]

    def text_stream(self) -> TextStream:
        vocabulary, shown = self.host.vocabulary, self.output_options
        return TextStream(
            vocabulary,
            self._stops,
            include_stop=shown.include_stop_string,
            keep_special=shown.keep_special_tokens,
            opens_text=vocabulary.opens_text(self.prompt_ids),
            shown=shown.shown_tokens,
        )

    def branch(self) -> Branch:
        """A continuation of the prompt with no tokens yet."""
        prompts = [self.prompt] if self.negative is None else [self.prompt, self.negative]
        sequences = [self.sequences.open(self.host.lane, prompt) for prompt in prompts]
        return Branch(sequences, self.grammar and self.grammar.fork(), int(self.rules.forces_first))

    def logits(self, branches: list[Branch], keep: int = 1) -> Steps[Logits]:
        """Runs the model, for the last `keep` tokens of each branch."""
        sequences = [branch.sequences[0] for branch in branches]
        if self.negative is None:
            return Logits((yield Forward(sequences, keep)))
        both = yield Forward(sequences + [branch.sequences[1] for branch in branches], keep)
        return Logits(*both.chunk(2))

    def score_prompt(self) -> Steps[None]:
        """Sends the prompt's logprobs, if the request asked for them."""
        if (top := self.output_options.prompt_logprobs) is not None:
            scoring = Scoring(self.host.scored, self.prompt, top, lambda more: self.unsent_prompt_logprobs.extend(more))
            taken = yield from scoring.run(lambda: self.sequences.open(self.host.lane, self.prompt))
            if self.prompt.cached_tokens is None and not self.lengths.most:
                # The prompt never runs, so the scheduler does not count what it was spared.
                self.prompt.cached_tokens = taken

    def finish_reasons(self, branches: list[Branch], tokens: list[int]) -> list[FinishReason | None]:
        """Why each branch would end, if it took its token. Call it once a step, before appending."""
        met = self._criteria_met(branches, tokens) if self.criteria else [False] * len(branches)
        return [self.finish_reason(*row) for row in zip(branches, tokens, met, strict=True)]

    def finish_reason(self, branch: Branch, token: int, meets_criterion: bool = False) -> FinishReason | None:
        """As `finish_reasons`, but it runs no stopping criterion itself."""
        options = self.options
        if token in options.eos_token_id:
            return FinishReason.EOS
        if options.stop_strings and self._completes_stop(branch.tokens, token):
            return FinishReason.STOP_STRING
        if branch.grammar and branch.grammar.ends_at(token):
            return FinishReason.STOP_STRING
        if meets_criterion:
            return FinishReason.CRITERION
        if len(branch.tokens) + 1 >= self.lengths.most:
            return FinishReason.LENGTH
        if options.max_time is not None and time.monotonic() - self.arrived_at > options.max_time:
            return FinishReason.TIME
        return None

    def plugin_rows(self, branches: list[Branch], width: int) -> tuple[list[int], list[int]]:
        """Plugins may count on as many rows at every step as generate() gives them, each in its place.

        Returns which branch fills each of those rows, and which row is each branch's own.
        """
        places = [branch.index for branch in branches]
        if len(set(places)) < len(places):
            places = list(range(len(branches)))
        fillers = [0] * max(width, max(places) + 1)
        for row, place in enumerate(places):
            fillers[place] = row
        return fillers, places

    def _criteria_met(self, branches: list[Branch], tokens: list[int]) -> list[bool]:
        fillers, places = self.plugin_rows(branches, self.options.num_return_sequences)
        rows = [[*self.prompt_ids, *branches[row].tokens, tokens[row]] for row in fillers]
        input_ids = torch.tensor(rows, device=self.host.device)
        met = torch.zeros(len(rows), dtype=torch.bool, device=self.host.device)
        for criterion in self.criteria:
            met |= criterion(input_ids, None)
        return list(met[places].tolist())

    def _completes_stop(self, earlier: list[int], token: int) -> bool:
        pieces, longest = self.host.vocabulary.pieces, max(map(len, self._stops))
        parts, missing = [pieces[token]], longest - 1
        for before in reversed(earlier):
            if missing <= 0:
                break
            parts.append(pieces[before])
            missing -= len(parts[-1])
        tail = b"".join(reversed(parts))
        return any(stop in tail for stop in self._stops)
