"""Every decoding option, with the name and meaning that it has in transformers' GenerationConfig.

An option is its field in config.proto and its entry here. The engine's checks and the HTTP fields follow from those
two, and `make stubs` writes the client's keywords and the table in docs/decoding.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Ids = tuple[int, ...]
# Arithmetic is float32, and this leaves room to multiply a logit by any value.
LARGEST = 1e30


class PluginCall(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex", "grammar", "choices", "gbnf"]
    value: str | tuple[str, ...]


class Transcription(NamedTuple):
    """None leaves the choice to the model."""

    language: str | None = None
    translate: bool | None = None
    return_timestamps: bool | None = None
    return_token_timestamps: bool | None = None
    initial_prompt: str | None = None
    condition_on_prev_tokens: bool | None = None
    temperatures: tuple[float, ...] | None = None
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None
    skip_silence: bool | None = None
    split_at_silences: bool | None = None


class Range(NamedTuple):
    low: float
    high: float = LARGEST
    above_low: bool = False
    below_high: bool = False

    def holds(self, value: float) -> bool:
        above = value > self.low if self.above_low else value >= self.low
        below = value < self.high if self.below_high else value <= self.high
        return above and below

    def describe(self, *, with_largest: bool) -> str:
        low = f"{'above' if self.above_low else 'at least'} {self.low:g}"
        high = f"{'below' if self.below_high else 'at most'} {self.high:g}"
        return f"{low} and {high}" if with_largest or self.high < LARGEST else low


class Need(NamedTuple):
    """What the other options must be, for one to have any effect."""

    remedy: str
    is_met: Callable[["DecodingOptions"], bool]


@dataclass(frozen=True)
class Entry:
    default: Any
    range: Range | None = None
    needs: tuple[Need, ...] = ()
    # A value, beside the default, that changes nothing and so has no needs.
    neutral: float | None = None
    # The engine's setting that caps the value, or the size of a list.
    limit: str | None = None
    is_token_id: bool = False
    # Whether a model's generation_config.json may set it.
    inherited: bool = True


def option(default: T, allowed: Range | None = None, *needs: Need, kw_only: bool = False, **rest: Any) -> T:
    """`default` is the library's. A new option is `kw_only`, so that none moves. The rest are Entry's."""
    return field(default=default, kw_only=kw_only, metadata={"entry": Entry(default, allowed, needs, **rest)})


def _may_sample(wanted: Transcription | None) -> bool:
    return wanted is not None and any(wanted.temperatures or ())


ANY = Range(-LARGEST)
POSITIVE = Range(1 / LARGEST)

_SAMPLING = Need("needs do_sample", lambda given: given.do_sample or _may_sample(given.transcription))
_BEAMS = Need("needs num_beams above 1", lambda given: given.num_beams > 1 or given.custom_generate is not None)
_NO_BEAMS = Need("needs num_beams 1", lambda given: given.num_beams == 1)
_NO_CUSTOM = Need("cannot be combined with custom_generate", lambda given: given.custom_generate is None)
_ASSISTANT = Need("needs use_assistant", lambda given: given.use_assistant)
_NO_ASSISTANT = Need("cannot be combined with use_assistant", lambda given: not given.use_assistant)
_LOOKUP = Need("needs prompt_lookup_num_tokens", lambda given: given.prompt_lookup_num_tokens > 0)
HIGHEST_PRIORITY = 5
PRIORITIES = Range(-HIGHEST_PRIORITY, HIGHEST_PRIORITY)
_DRY = Need("needs dry_multiplier", lambda given: given.dry_multiplier > 0)
_XTC = Need("needs xtc_probability", lambda given: given.xtc_probability > 0)
_END_TOKEN = Need("needs an eos_token_id", lambda given: bool(given.eos_token_id))


@dataclass(frozen=True)
class DecodingOptions:
    max_new_tokens: int | None = option(None, Range(0))
    min_new_tokens: int | None = option(None, Range(0))
    max_length: int | None = option(None, Range(1))
    min_length: int = option(0, Range(0))
    max_time: float | None = option(None, Range(0))
    stop_strings: tuple[str, ...] = option((), limit="max_stop_strings")
    eos_token_id: Ids = option((), limit="max_eos_tokens")
    max_reasoning_tokens: int | None = option(None, Range(0), inherited=False, kw_only=True)

    do_sample: bool = option(False)
    temperature: float = option(1.0, Range(0), _SAMPLING, neutral=0)
    top_k: int = option(50, Range(0), _SAMPLING, neutral=0)
    top_p: float = option(1.0, Range(0, 1), _SAMPLING)
    min_p: float = option(0.0, Range(0, 1), _SAMPLING)
    top_h: float | None = option(None, Range(0, 1, above_low=True), _SAMPLING, neutral=1)
    typical_p: float = option(1.0, Range(0, 1, above_low=True), _SAMPLING)
    epsilon_cutoff: float = option(0.0, Range(0, 1, below_high=True), _SAMPLING)
    eta_cutoff: float = option(0.0, Range(0, 1, below_high=True), _SAMPLING)
    xtc_probability: float = option(0.0, Range(0, 1), _SAMPLING, kw_only=True)
    xtc_threshold: float = option(0.1, Range(0, 1), _XTC, kw_only=True)
    # A checkpoint does not get to make every request draw alike.
    seed: int | None = option(None, inherited=False)
    num_return_sequences: int = option(1, Range(1), limit="max_sequences")

    num_beams: int = option(1, Range(1), limit="max_sequences")
    # A length to this power must stay finite.
    length_penalty: float = option(1.0, Range(-50, 50), _BEAMS)
    early_stopping: bool | Literal["never"] = option(False, None, _BEAMS)

    use_assistant: bool = option(False, None, _NO_CUSTOM, _NO_BEAMS, inherited=False)
    num_assistant_tokens: int = option(20, Range(1), _ASSISTANT)
    assistant_confidence_threshold: float = option(0.4, Range(0, 1), _ASSISTANT)
    prompt_lookup_num_tokens: int = option(0, Range(0), _NO_ASSISTANT, _NO_CUSTOM, _NO_BEAMS)
    max_matching_ngram_size: int = option(2, Range(1, 64), _LOOKUP)

    guidance_scale: float = option(1.0, ANY)

    repetition_penalty: float = option(1.0, POSITIVE)
    encoder_repetition_penalty: float = option(1.0, POSITIVE)
    no_repeat_ngram_size: int = option(0, Range(0))
    encoder_no_repeat_ngram_size: int = option(0, Range(0))
    bad_words_ids: tuple[Ids, ...] = option((), limit="max_listed_tokens")
    sequence_bias: tuple[tuple[Ids, float], ...] = option((), limit="max_listed_tokens")
    suppress_tokens: Ids = option(())
    begin_suppress_tokens: Ids = option(())
    forced_bos_token_id: Ids = option(())
    forced_eos_token_id: Ids = option(())
    decoder_start_token_id: int | None = option(None, is_token_id=True)
    exponential_decay_length_penalty: tuple[int, float] | None = option(None, None, _END_TOKEN)
    renormalize_logits: bool = option(False)
    remove_invalid_values: bool = option(False)
    presence_penalty: float = option(0.0, ANY)
    frequency_penalty: float = option(0.0, ANY)
    dry_multiplier: float = option(0.0, Range(0), kw_only=True)
    dry_base: float = option(1.75, Range(1), _DRY, kw_only=True)
    dry_allowed_length: int = option(2, Range(0), _DRY, kw_only=True)
    dry_penalty_last_n: int = option(-1, Range(-1), _DRY, neutral=0, kw_only=True)
    dry_sequence_breakers: tuple[str, ...] = option(
        ("\n", ":", '"', "*"), None, _DRY, limit="max_stop_strings", kw_only=True
    )

    # Nor does a checkpoint get to choose code.
    constraint: Constraint | None = option(None, inherited=False)
    logits_processors: tuple[PluginCall, ...] = option((), limit="max_plugins", inherited=False)
    stopping_criteria: tuple[PluginCall, ...] = option((), limit="max_plugins", inherited=False)
    custom_generate: PluginCall | None = option(None, inherited=False)

    # It means something else in transformers, and many checkpoints are saved with it off after training.
    use_cache: bool = option(True, inherited=False)
    use_model_defaults: bool = option(True, inherited=False)
    priority: int = option(0, PRIORITIES, inherited=False, kw_only=True)
    # A speech model's defaults have other names, and are read with its control tokens.
    transcription: Transcription | None = option(None, inherited=False)

    # generate() has neither: a checkpoint names its languages in its tokenizer, and by forced_bos_token_id.
    source_language: str | None = option(None, inherited=False)
    target_language: str | None = option(None, inherited=False)


ENTRIES: dict[str, Entry] = {each.name: each.metadata["entry"] for each in fields(DecodingOptions)}
