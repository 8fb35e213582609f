from tandem.v1 import config_pb2 as _config_pb2
from tandem.v1 import inputs_pb2 as _inputs_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_EOS: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_STOP_STRING: _ClassVar[FinishReason]
    FINISH_REASON_TIME: _ClassVar[FinishReason]
    FINISH_REASON_CRITERION: _ClassVar[FinishReason]
    FINISH_REASON_CAPACITY: _ClassVar[FinishReason]
    FINISH_REASON_TOOL_CALLS: _ClassVar[FinishReason]

class DecodingMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DECODING_MODE_UNSPECIFIED: _ClassVar[DecodingMode]
    DECODING_MODE_GREEDY: _ClassVar[DecodingMode]
    DECODING_MODE_SAMPLE: _ClassVar[DecodingMode]
    DECODING_MODE_BEAM_SEARCH: _ClassVar[DecodingMode]
    DECODING_MODE_BEAM_SAMPLE: _ClassVar[DecodingMode]
    DECODING_MODE_ASSISTED: _ClassVar[DecodingMode]
    DECODING_MODE_CUSTOM: _ClassVar[DecodingMode]
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_EOS: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_STOP_STRING: FinishReason
FINISH_REASON_TIME: FinishReason
FINISH_REASON_CRITERION: FinishReason
FINISH_REASON_CAPACITY: FinishReason
FINISH_REASON_TOOL_CALLS: FinishReason
DECODING_MODE_UNSPECIFIED: DecodingMode
DECODING_MODE_GREEDY: DecodingMode
DECODING_MODE_SAMPLE: DecodingMode
DECODING_MODE_BEAM_SEARCH: DecodingMode
DECODING_MODE_BEAM_SAMPLE: DecodingMode
DECODING_MODE_ASSISTED: DecodingMode
DECODING_MODE_CUSTOM: DecodingMode

class OutputOptions(_message.Message):
    __slots__ = ("logprobs", "prompt_logprobs", "include_stop_string", "keep_special_tokens", "processed_logprobs", "separate_reasoning", "tool_call_fragments", "output_hidden_states", "output_attentions")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    KEEP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROCESSED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SEPARATE_REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ATTENTIONS_FIELD_NUMBER: _ClassVar[int]
    logprobs: int
    prompt_logprobs: int
    include_stop_string: bool
    keep_special_tokens: bool
    processed_logprobs: bool
    separate_reasoning: bool
    tool_call_fragments: bool
    output_hidden_states: Layers
    output_attentions: Layers
    def __init__(self, logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., include_stop_string: bool = ..., keep_special_tokens: bool = ..., processed_logprobs: bool = ..., separate_reasoning: bool = ..., tool_call_fragments: bool = ..., output_hidden_states: _Optional[_Union[Layers, _Mapping]] = ..., output_attentions: _Optional[_Union[Layers, _Mapping]] = ...) -> None: ...

class Layers(_message.Message):
    __slots__ = ("indexes",)
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, indexes: _Optional[_Iterable[int]] = ...) -> None: ...

class LayerTensor(_message.Message):
    __slots__ = ("layer", "values")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    layer: int
    values: _inputs_pb2.Tensor
    def __init__(self, layer: _Optional[int] = ..., values: _Optional[_Union[_inputs_pb2.Tensor, _Mapping]] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("request_id", "outputs", "usage", "timings", "mode", "prompt_logprobs", "config", "encoder_hidden_states", "encoder_attentions", "pooled")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    ENCODER_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_ATTENTIONS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    usage: Usage
    timings: Timings
    mode: DecodingMode
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[TokenLogprobs]
    config: _config_pb2.GenerationConfig
    encoder_hidden_states: _containers.RepeatedCompositeFieldContainer[LayerTensor]
    encoder_attentions: _containers.RepeatedCompositeFieldContainer[LayerTensor]
    pooled: _inputs_pb2.Tensor
    def __init__(self, request_id: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., mode: _Optional[_Union[DecodingMode, str]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[TokenLogprobs, _Mapping]]] = ..., config: _Optional[_Union[_config_pb2.GenerationConfig, _Mapping]] = ..., encoder_hidden_states: _Optional[_Iterable[_Union[LayerTensor, _Mapping]]] = ..., encoder_attentions: _Optional[_Iterable[_Union[LayerTensor, _Mapping]]] = ..., pooled: _Optional[_Union[_inputs_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("index", "text", "token_ids", "finish_reason", "score", "logprobs", "text_bytes", "segments", "language", "tool_calls", "reasoning", "tool_call_fragments", "hidden_states", "attentions", "cross_attentions")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    ATTENTIONS_FIELD_NUMBER: _ClassVar[int]
    CROSS_ATTENTIONS_FIELD_NUMBER: _ClassVar[int]
    index: int
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: FinishReason
    score: float
    logprobs: _containers.RepeatedCompositeFieldContainer[TokenLogprobs]
    text_bytes: bytes
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    language: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[_inputs_pb2.ToolCall]
    reasoning: str
    tool_call_fragments: _containers.RepeatedCompositeFieldContainer[ToolCallFragment]
    hidden_states: _containers.RepeatedCompositeFieldContainer[LayerTensor]
    attentions: _containers.RepeatedCompositeFieldContainer[LayerTensor]
    cross_attentions: _containers.RepeatedCompositeFieldContainer[LayerTensor]
    def __init__(self, index: _Optional[int] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., score: _Optional[float] = ..., logprobs: _Optional[_Iterable[_Union[TokenLogprobs, _Mapping]]] = ..., text_bytes: _Optional[bytes] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., language: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[_inputs_pb2.ToolCall, _Mapping]]] = ..., reasoning: _Optional[str] = ..., tool_call_fragments: _Optional[_Iterable[_Union[ToolCallFragment, _Mapping]]] = ..., hidden_states: _Optional[_Iterable[_Union[LayerTensor, _Mapping]]] = ..., attentions: _Optional[_Iterable[_Union[LayerTensor, _Mapping]]] = ..., cross_attentions: _Optional[_Iterable[_Union[LayerTensor, _Mapping]]] = ...) -> None: ...

class ToolCallFragment(_message.Message):
    __slots__ = ("index", "id", "name", "arguments")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    index: int
    id: str
    name: str
    arguments: str
    def __init__(self, index: _Optional[int] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("start_seconds", "end_seconds", "text", "token_ids", "token_timestamps", "words", "window_start_seconds", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    END_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    AVG_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_RATIO_FIELD_NUMBER: _ClassVar[int]
    NO_SPEECH_PROB_FIELD_NUMBER: _ClassVar[int]
    start_seconds: float
    end_seconds: float
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    token_timestamps: _containers.RepeatedScalarFieldContainer[float]
    words: _containers.RepeatedCompositeFieldContainer[Word]
    window_start_seconds: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    def __init__(self, start_seconds: _Optional[float] = ..., end_seconds: _Optional[float] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., token_timestamps: _Optional[_Iterable[float]] = ..., words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., window_start_seconds: _Optional[float] = ..., temperature: _Optional[float] = ..., avg_logprob: _Optional[float] = ..., compression_ratio: _Optional[float] = ..., no_speech_prob: _Optional[float] = ...) -> None: ...

class Word(_message.Message):
    __slots__ = ("start_seconds", "end_seconds", "text")
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    END_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    start_seconds: float
    end_seconds: float
    text: str
    def __init__(self, start_seconds: _Optional[float] = ..., end_seconds: _Optional[float] = ..., text: _Optional[str] = ...) -> None: ...

class TokenLogprobs(_message.Message):
    __slots__ = ("token", "top")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    token: TokenLogprob
    top: _containers.RepeatedCompositeFieldContainer[TokenLogprob]
    def __init__(self, token: _Optional[_Union[TokenLogprob, _Mapping]] = ..., top: _Optional[_Iterable[_Union[TokenLogprob, _Mapping]]] = ...) -> None: ...

class TokenLogprob(_message.Message):
    __slots__ = ("id", "logprob", "piece")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    piece: bytes
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., piece: _Optional[bytes] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "generated_tokens", "cached_tokens", "drafted_tokens", "accepted_tokens", "truncated_tokens", "reasoning_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    truncated_tokens: int
    reasoning_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., truncated_tokens: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("preprocess_seconds", "queue_seconds", "prefill_seconds", "decode_seconds")
    PREPROCESS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    preprocess_seconds: float
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    def __init__(self, preprocess_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., prefill_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ...) -> None: ...
