from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Truncation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRUNCATION_UNSPECIFIED: _ClassVar[Truncation]
    TRUNCATION_END: _ClassVar[Truncation]
    TRUNCATION_START: _ClassVar[Truncation]
    TRUNCATION_OLDEST_TURNS: _ClassVar[Truncation]

class Modality(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODALITY_UNSPECIFIED: _ClassVar[Modality]
    MODALITY_IMAGE: _ClassVar[Modality]
    MODALITY_AUDIO: _ClassVar[Modality]
    MODALITY_VIDEO: _ClassVar[Modality]

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]
TRUNCATION_UNSPECIFIED: Truncation
TRUNCATION_END: Truncation
TRUNCATION_START: Truncation
TRUNCATION_OLDEST_TURNS: Truncation
MODALITY_UNSPECIFIED: Modality
MODALITY_IMAGE: Modality
MODALITY_AUDIO: Modality
MODALITY_VIDEO: Modality
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_BOOL: DataType

class Prompt(_message.Message):
    __slots__ = ("text", "tokens", "embeds", "chat", "encoder_decoder", "media", "mm_processor_kwargs", "cache_salt", "tokenization")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EMBEDS_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZATION_FIELD_NUMBER: _ClassVar[int]
    text: str
    tokens: TokensPrompt
    embeds: Tensor
    chat: Chat
    encoder_decoder: EncoderDecoderPrompt
    media: _containers.RepeatedCompositeFieldContainer[Media]
    mm_processor_kwargs: str
    cache_salt: str
    tokenization: TokenizationOptions
    def __init__(self, text: _Optional[str] = ..., tokens: _Optional[_Union[TokensPrompt, _Mapping]] = ..., embeds: _Optional[_Union[Tensor, _Mapping]] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ..., encoder_decoder: _Optional[_Union[EncoderDecoderPrompt, _Mapping]] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ..., mm_processor_kwargs: _Optional[str] = ..., cache_salt: _Optional[str] = ..., tokenization: _Optional[_Union[TokenizationOptions, _Mapping]] = ...) -> None: ...

class TokensPrompt(_message.Message):
    __slots__ = ("ids", "attention_mask", "position_ids", "token_type_ids", "text")
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_MASK_FIELD_NUMBER: _ClassVar[int]
    POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPE_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    attention_mask: _containers.RepeatedScalarFieldContainer[int]
    position_ids: _containers.RepeatedScalarFieldContainer[int]
    token_type_ids: _containers.RepeatedScalarFieldContainer[int]
    text: str
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., attention_mask: _Optional[_Iterable[int]] = ..., position_ids: _Optional[_Iterable[int]] = ..., token_type_ids: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ...) -> None: ...

class EncoderDecoderPrompt(_message.Message):
    __slots__ = ("encoder", "encoder_outputs", "decoder")
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    ENCODER_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    encoder: SingletonPrompt
    encoder_outputs: Tensor
    decoder: SingletonPrompt
    def __init__(self, encoder: _Optional[_Union[SingletonPrompt, _Mapping]] = ..., encoder_outputs: _Optional[_Union[Tensor, _Mapping]] = ..., decoder: _Optional[_Union[SingletonPrompt, _Mapping]] = ...) -> None: ...

class SingletonPrompt(_message.Message):
    __slots__ = ("text", "tokens", "embeds", "media")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EMBEDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    text: str
    tokens: TokensPrompt
    embeds: Tensor
    media: _containers.RepeatedCompositeFieldContainer[Media]
    def __init__(self, text: _Optional[str] = ..., tokens: _Optional[_Union[TokensPrompt, _Mapping]] = ..., embeds: _Optional[_Union[Tensor, _Mapping]] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ...) -> None: ...

class TokenizationOptions(_message.Message):
    __slots__ = ("add_special_tokens", "truncate_to", "truncation")
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_TO_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_FIELD_NUMBER: _ClassVar[int]
    add_special_tokens: bool
    truncate_to: int
    truncation: Truncation
    def __init__(self, add_special_tokens: bool = ..., truncate_to: _Optional[int] = ..., truncation: _Optional[_Union[Truncation, str]] = ...) -> None: ...

class Chat(_message.Message):
    __slots__ = ("messages", "continue_final_message", "tools", "template_kwargs", "reasoning_effort", "enable_thinking")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    REASONING_EFFORT_FIELD_NUMBER: _ClassVar[int]
    ENABLE_THINKING_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    continue_final_message: bool
    tools: _containers.RepeatedScalarFieldContainer[str]
    template_kwargs: str
    reasoning_effort: str
    enable_thinking: bool
    def __init__(self, messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., continue_final_message: bool = ..., tools: _Optional[_Iterable[str]] = ..., template_kwargs: _Optional[str] = ..., reasoning_effort: _Optional[str] = ..., enable_thinking: bool = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "parts", "tool_calls", "tool_call_id", "name", "reasoning", "template_fields")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELDS_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    parts: _containers.RepeatedCompositeFieldContainer[ContentPart]
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tool_call_id: str
    name: str
    reasoning: str
    template_fields: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[ContentPart, _Mapping]]] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., tool_call_id: _Optional[str] = ..., name: _Optional[str] = ..., reasoning: _Optional[str] = ..., template_fields: _Optional[str] = ...) -> None: ...

class ContentPart(_message.Message):
    __slots__ = ("text", "media")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    text: str
    media: Media
    def __init__(self, text: _Optional[str] = ..., media: _Optional[_Union[Media, _Mapping]] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("modality", "data", "tensor", "sample_rate", "uuid", "etag")
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    ETAG_FIELD_NUMBER: _ClassVar[int]
    modality: Modality
    data: bytes
    tensor: Tensor
    sample_rate: int
    uuid: str
    etag: str
    def __init__(self, modality: _Optional[_Union[Modality, str]] = ..., data: _Optional[bytes] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., sample_rate: _Optional[int] = ..., uuid: _Optional[str] = ..., etag: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ProcessorInputs(_message.Message):
    __slots__ = ("decoder_only", "encoder_decoder", "fingerprint", "prompt", "truncated_tokens", "padding_tokens")
    DECODER_ONLY_FIELD_NUMBER: _ClassVar[int]
    ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    decoder_only: DecoderOnlyInputs
    encoder_decoder: EncoderDecoderInputs
    fingerprint: str
    prompt: str
    truncated_tokens: int
    padding_tokens: int
    def __init__(self, decoder_only: _Optional[_Union[DecoderOnlyInputs, _Mapping]] = ..., encoder_decoder: _Optional[_Union[EncoderDecoderInputs, _Mapping]] = ..., fingerprint: _Optional[str] = ..., prompt: _Optional[str] = ..., truncated_tokens: _Optional[int] = ..., padding_tokens: _Optional[int] = ...) -> None: ...

class DecoderOnlyInputs(_message.Message):
    __slots__ = ("prompt_token_ids", "prompt_embeds", "position_ids", "token_type_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_EMBEDS_FIELD_NUMBER: _ClassVar[int]
    POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPE_IDS_FIELD_NUMBER: _ClassVar[int]
    MULTI_MODAL_DATA_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_embeds: Tensor
    position_ids: _containers.RepeatedScalarFieldContainer[int]
    token_type_ids: _containers.RepeatedScalarFieldContainer[int]
    multi_modal_data: _containers.RepeatedCompositeFieldContainer[MultiModalData]
    mm_processor_kwargs: str
    cache_salt: str
    def __init__(self, prompt_token_ids: _Optional[_Iterable[int]] = ..., prompt_embeds: _Optional[_Union[Tensor, _Mapping]] = ..., position_ids: _Optional[_Iterable[int]] = ..., token_type_ids: _Optional[_Iterable[int]] = ..., multi_modal_data: _Optional[_Iterable[_Union[MultiModalData, _Mapping]]] = ..., mm_processor_kwargs: _Optional[str] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class EncoderDecoderInputs(_message.Message):
    __slots__ = ("encoder_prompt_token_ids", "encoder_prompt_embeds", "encoder_outputs", "encoder_multi_modal_data", "decoder_prompt_token_ids", "decoder_position_ids", "decoder_multi_modal_data", "mm_processor_kwargs", "cache_salt")
    ENCODER_PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_PROMPT_EMBEDS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_MULTI_MODAL_DATA_FIELD_NUMBER: _ClassVar[int]
    DECODER_PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DECODER_POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    DECODER_MULTI_MODAL_DATA_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    encoder_prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    encoder_prompt_embeds: Tensor
    encoder_outputs: Tensor
    encoder_multi_modal_data: _containers.RepeatedCompositeFieldContainer[MultiModalData]
    decoder_prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    decoder_position_ids: _containers.RepeatedScalarFieldContainer[int]
    decoder_multi_modal_data: _containers.RepeatedCompositeFieldContainer[MultiModalData]
    mm_processor_kwargs: str
    cache_salt: str
    def __init__(self, encoder_prompt_token_ids: _Optional[_Iterable[int]] = ..., encoder_prompt_embeds: _Optional[_Union[Tensor, _Mapping]] = ..., encoder_outputs: _Optional[_Union[Tensor, _Mapping]] = ..., encoder_multi_modal_data: _Optional[_Iterable[_Union[MultiModalData, _Mapping]]] = ..., decoder_prompt_token_ids: _Optional[_Iterable[int]] = ..., decoder_position_ids: _Optional[_Iterable[int]] = ..., decoder_multi_modal_data: _Optional[_Iterable[_Union[MultiModalData, _Mapping]]] = ..., mm_processor_kwargs: _Optional[str] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class MultiModalData(_message.Message):
    __slots__ = ("modality", "features", "placeholders", "uuid", "seconds")
    class FeaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDERS_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    modality: Modality
    features: _containers.MessageMap[str, Tensor]
    placeholders: _containers.RepeatedCompositeFieldContainer[TokenRange]
    uuid: str
    seconds: float
    def __init__(self, modality: _Optional[_Union[Modality, str]] = ..., features: _Optional[_Mapping[str, Tensor]] = ..., placeholders: _Optional[_Iterable[_Union[TokenRange, _Mapping]]] = ..., uuid: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class TokenRange(_message.Message):
    __slots__ = ("offset", "length")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
