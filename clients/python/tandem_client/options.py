"""The keywords that a call takes. None always means "not given"."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from tandem.options.keywords import Plugin
from tandem.values import Array
from tandem_client.prompts import Ids, PromptLike

__all__ = ["Options", "Plugin", "PromptOptions"]

PluginLike: TypeAlias = str | Plugin | tuple[str, Mapping[str, Any]] | Mapping[str, Any]


class PromptOptions(TypedDict, total=False):
    # The prompt, under the names of generate().
    input_ids: Ids | None
    attention_mask: Ids | None
    position_ids: Ids | None
    token_type_ids: Ids | None
    inputs_embeds: Array | None
    encoder_outputs: Any
    decoder_input_ids: Ids | None
    decoder_prompt: str | Ids | None

    # Chat.
    tools: Sequence[Mapping[str, Any] | str] | None
    continue_final_message: bool | None
    template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    enable_thinking: bool | None

    # Media: one item, or a list.
    images: Any
    audio: Any
    videos: Any
    media: Any
    mm_processor_kwargs: Mapping[str, Any] | None

    add_special_tokens: bool | None
    truncate_to: int | None
    truncation: Literal["end", "start", "oldest_turns"] | None
    cache_salt: str | None

    # Seconds until the call fails with DEADLINE_EXCEEDED.
    timeout: float | None


class Options(PromptOptions, total=False):
    # Generated from tandem/options/ by `make stubs`.
    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int | None
    min_length: int | None
    max_time: float | None
    stop_strings: str | Sequence[str] | None
    eos_token_id: int | Ids | None
    max_reasoning_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    top_h: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    seed: int | None
    num_return_sequences: int | None
    xtc_probability: float | None
    xtc_threshold: float | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    use_assistant: bool | None
    num_assistant_tokens: int | None
    assistant_confidence_threshold: float | None
    prompt_lookup_num_tokens: int | None
    max_matching_ngram_size: int | None
    guidance_scale: float | None
    repetition_penalty: float | None
    encoder_repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    encoder_no_repeat_ngram_size: int | None
    bad_words_ids: Sequence[Ids] | None
    sequence_bias: Mapping[Any, float] | Sequence[Sequence[Any]] | None
    suppress_tokens: int | Ids | None
    begin_suppress_tokens: int | Ids | None
    forced_bos_token_id: int | Ids | None
    forced_eos_token_id: int | Ids | None
    decoder_start_token_id: int | None
    exponential_decay_length_penalty: tuple[int, float] | None
    renormalize_logits: bool | None
    remove_invalid_values: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Sequence[str] | None
    logits_processors: PluginLike | Sequence[PluginLike] | None
    stopping_criteria: PluginLike | Sequence[PluginLike] | None
    custom_generate: PluginLike | None
    use_cache: bool | None
    use_model_defaults: bool | None
    priority: int | None
    source_language: str | None
    target_language: str | None
    json_schema: Any
    regex: str | None
    grammar: str | None
    gbnf: str | None
    choices: Sequence[str] | None
    language: str | None
    task: Literal["transcribe", "translate"] | None
    return_timestamps: bool | Literal["segment", "word"] | None
    return_token_timestamps: bool | None
    initial_prompt: str | None
    condition_on_prev_tokens: bool | None
    compression_ratio_threshold: float | None
    logprob_threshold: float | None
    no_speech_threshold: float | None
    temperatures: Sequence[float] | None
    skip_silence: bool | None
    split_at_silences: bool | None
    # End of the generated part.

    # Another name of logits_processors.
    logits_processor: PluginLike | Sequence[PluginLike] | None
    bos_token_id: int | None
    pad_token_id: int | None

    negative_prompt: "PromptLike | None"
    negative_prompt_ids: Ids | None
    negative_prompt_attention_mask: Ids | None

    # A dictionary of these options, or a transformers.GenerationConfig. Keywords override it.
    generation_config: Any
    return_dict_in_generate: bool | None

    logprobs: int | None
    prompt_logprobs: int | None
    processed_logprobs: bool | None
    include_stop_string: bool | None
    keep_special_tokens: bool | None
    separate_reasoning: bool | None
    tool_call_fragments: bool | None
    # True for every layer, or the indexes of some.
    output_hidden_states: bool | int | Sequence[int] | None
    output_attentions: bool | int | Sequence[int] | None

    # "auto", "none", "required", or the name of the tool to call.
    tool_choice: str | None
    parallel_tool_calls: bool | None

    request_id: str | None
