"""A request's options, as the engine holds them, and the mode that they choose."""

from dataclasses import dataclass, field
from enum import Enum, auto

from tandem.options.table import Constraint, DecodingOptions, Ids, PluginCall

__all__ = ["Constraint", "Ids", "Mode", "Options", "OutputOptions", "PluginCall"]


class Mode(Enum):
    GREEDY = auto()
    SAMPLE = auto()
    BEAM_SEARCH = auto()
    BEAM_SAMPLE = auto()
    ASSISTED = auto()
    CUSTOM = auto()


@dataclass(frozen=True)
class Options(DecodingOptions):
    """The fields have the names and meanings of transformers' GenerationConfig, and its defaults."""

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def drafts(self) -> bool:
        return self.use_assistant or self.prompt_lookup_num_tokens > 0

    @property
    def mode(self) -> Mode:
        if self.custom_generate is not None:
            return Mode.CUSTOM
        if self.num_beams > 1:
            return Mode.BEAM_SAMPLE if self.samples else Mode.BEAM_SEARCH
        if self.drafts:
            return Mode.ASSISTED
        return Mode.SAMPLE if self.samples else Mode.GREEDY


@dataclass(frozen=True)
class OutputOptions:
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    include_stop_string: bool = False
    keep_special_tokens: bool = False
    processed_logprobs: bool = False
    # Whether each token's logprobs are to be RatedLogprobs.
    rates_tokens: bool = field(default=False, kw_only=True)
    # Special tokens that stay in the text even so: the marks of thoughts and calls, for the preprocessor to parse.
    shown_tokens: frozenset[int] = frozenset()
