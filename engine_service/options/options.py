"""A request's options, with the names and meanings of transformers' GenerationConfig."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

Ids = tuple[int, ...]


class Mode(Enum):
    GREEDY = auto()
    SAMPLE = auto()
    BEAM_SEARCH = auto()
    BEAM_SAMPLE = auto()
    ASSISTED = auto()
    CUSTOM = auto()


class PluginCall(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex", "grammar", "choices"]
    value: str | tuple[str, ...]


class Transcription(NamedTuple):
    language: str | None = None
    translate: bool = False
    return_timestamps: bool = False


@dataclass(frozen=True)
class Options:
    """The defaults are the library's."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None
    min_length: int = 0
    max_time: float | None = None
    stop_strings: tuple[str, ...] = ()
    eos_token_id: Ids = ()

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    top_h: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    seed: int | None = None
    num_return_sequences: int = 1

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    use_assistant: bool = False
    num_assistant_tokens: int = 20
    assistant_confidence_threshold: float = 0.4
    prompt_lookup_num_tokens: int = 0
    max_matching_ngram_size: int = 2

    guidance_scale: float = 1.0

    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[Ids, ...] = ()
    sequence_bias: tuple[tuple[Ids, float], ...] = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()
    forced_bos_token_id: Ids = ()
    forced_eos_token_id: Ids = ()
    decoder_start_token_id: int | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    renormalize_logits: bool = False
    remove_invalid_values: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    constraint: Constraint | None = None
    logits_processors: tuple[PluginCall, ...] = ()
    stopping_criteria: tuple[PluginCall, ...] = ()
    custom_generate: PluginCall | None = None

    use_cache: bool = True
    use_model_defaults: bool = True
    transcription: Transcription | None = None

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
