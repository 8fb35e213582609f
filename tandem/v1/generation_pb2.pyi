from google.protobuf import any_pb2 as _any_pb2
from tandem.v1 import config_pb2 as _config_pb2
from tandem.v1 import embeddings_pb2 as _embeddings_pb2
from tandem.v1 import inputs_pb2 as _inputs_pb2
from tandem.v1 import outputs_pb2 as _outputs_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ToolMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TOOL_MODE_UNSPECIFIED: _ClassVar[ToolMode]
    TOOL_MODE_AUTO: _ClassVar[ToolMode]
    TOOL_MODE_NONE: _ClassVar[ToolMode]
    TOOL_MODE_REQUIRED: _ClassVar[ToolMode]
TOOL_MODE_UNSPECIFIED: ToolMode
TOOL_MODE_AUTO: ToolMode
TOOL_MODE_NONE: ToolMode
TOOL_MODE_REQUIRED: ToolMode

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "inputs", "config", "negative_prompt", "negative_inputs", "output", "request_id", "model", "tool_choice")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_PROMPT_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    prompt: _inputs_pb2.Prompt
    inputs: _inputs_pb2.ProcessorInputs
    config: _config_pb2.GenerationConfig
    negative_prompt: _inputs_pb2.Prompt
    negative_inputs: _inputs_pb2.ProcessorInputs
    output: _outputs_pb2.OutputOptions
    request_id: str
    model: str
    tool_choice: ToolChoice
    def __init__(self, prompt: _Optional[_Union[_inputs_pb2.Prompt, _Mapping]] = ..., inputs: _Optional[_Union[_inputs_pb2.ProcessorInputs, _Mapping]] = ..., config: _Optional[_Union[_config_pb2.GenerationConfig, _Mapping]] = ..., negative_prompt: _Optional[_Union[_inputs_pb2.Prompt, _Mapping]] = ..., negative_inputs: _Optional[_Union[_inputs_pb2.ProcessorInputs, _Mapping]] = ..., output: _Optional[_Union[_outputs_pb2.OutputOptions, _Mapping]] = ..., request_id: _Optional[str] = ..., model: _Optional[str] = ..., tool_choice: _Optional[_Union[ToolChoice, _Mapping]] = ...) -> None: ...

class ToolChoice(_message.Message):
    __slots__ = ("mode", "name", "single_call")
    MODE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SINGLE_CALL_FIELD_NUMBER: _ClassVar[int]
    mode: ToolMode
    name: str
    single_call: bool
    def __init__(self, mode: _Optional[_Union[ToolMode, str]] = ..., name: _Optional[str] = ..., single_call: bool = ...) -> None: ...

class GenerateBatchRequest(_message.Message):
    __slots__ = ("requests", "config", "model")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[GenerateRequest]
    config: _config_pb2.GenerationConfig
    model: str
    def __init__(self, requests: _Optional[_Iterable[_Union[GenerateRequest, _Mapping]]] = ..., config: _Optional[_Union[_config_pb2.GenerationConfig, _Mapping]] = ..., model: _Optional[str] = ...) -> None: ...

class GenerateBatchResponse(_message.Message):
    __slots__ = ("index", "response", "failure")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    index: int
    response: _outputs_pb2.GenerateResponse
    failure: Failure
    def __init__(self, index: _Optional[int] = ..., response: _Optional[_Union[_outputs_pb2.GenerateResponse, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "details")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    details: _containers.RepeatedCompositeFieldContainer[_any_pb2.Any]
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., details: _Optional[_Iterable[_Union[_any_pb2.Any, _Mapping]]] = ...) -> None: ...

class PreprocessRequest(_message.Message):
    __slots__ = ("prompt", "model")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    prompt: _inputs_pb2.Prompt
    model: str
    def __init__(self, prompt: _Optional[_Union[_inputs_pb2.Prompt, _Mapping]] = ..., model: _Optional[str] = ...) -> None: ...

class PreprocessResponse(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _inputs_pb2.ProcessorInputs
    def __init__(self, inputs: _Optional[_Union[_inputs_pb2.ProcessorInputs, _Mapping]] = ...) -> None: ...

class DetokenizeRequest(_message.Message):
    __slots__ = ("token_ids", "keep_special_tokens", "model")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    KEEP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    keep_special_tokens: bool
    model: str
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., keep_special_tokens: bool = ..., model: _Optional[str] = ...) -> None: ...

class DetokenizeResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class GetVocabularyRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class GetVocabularyResponse(_message.Message):
    __slots__ = ("pieces", "special_token_ids", "strips_leading_space", "fingerprint")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STRIPS_LEADING_SPACE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedScalarFieldContainer[bytes]
    special_token_ids: _containers.RepeatedScalarFieldContainer[int]
    strips_leading_space: bool
    fingerprint: str
    def __init__(self, pieces: _Optional[_Iterable[bytes]] = ..., special_token_ids: _Optional[_Iterable[int]] = ..., strips_leading_space: bool = ..., fingerprint: _Optional[str] = ...) -> None: ...

class GetModelInfoRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class GetModelInfoResponse(_message.Message):
    __slots__ = ("model", "is_encoder_decoder", "context_length", "vocab_size", "hidden_size", "modalities", "defaults", "runtime", "plugins", "revision", "fingerprint", "deterministic", "bos_token_id", "load", "weights_digest", "models", "adapters", "task", "embedding_size")
    class RuntimeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    MODALITIES_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    PLUGINS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    BOS_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    model: str
    is_encoder_decoder: bool
    context_length: int
    vocab_size: int
    hidden_size: int
    modalities: _containers.RepeatedScalarFieldContainer[_inputs_pb2.Modality]
    defaults: _config_pb2.GenerationConfig
    runtime: _containers.ScalarMap[str, str]
    plugins: _containers.RepeatedScalarFieldContainer[str]
    revision: str
    fingerprint: str
    deterministic: bool
    bos_token_id: int
    load: EngineLoad
    weights_digest: str
    models: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    task: _embeddings_pb2.ModelTask
    embedding_size: int
    def __init__(self, model: _Optional[str] = ..., is_encoder_decoder: bool = ..., context_length: _Optional[int] = ..., vocab_size: _Optional[int] = ..., hidden_size: _Optional[int] = ..., modalities: _Optional[_Iterable[_Union[_inputs_pb2.Modality, str]]] = ..., defaults: _Optional[_Union[_config_pb2.GenerationConfig, _Mapping]] = ..., runtime: _Optional[_Mapping[str, str]] = ..., plugins: _Optional[_Iterable[str]] = ..., revision: _Optional[str] = ..., fingerprint: _Optional[str] = ..., deterministic: bool = ..., bos_token_id: _Optional[int] = ..., load: _Optional[_Union[EngineLoad, _Mapping]] = ..., weights_digest: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[str]] = ..., task: _Optional[_Union[_embeddings_pb2.ModelTask, str]] = ..., embedding_size: _Optional[int] = ...) -> None: ...

class EngineLoad(_message.Message):
    __slots__ = ("running_requests", "waiting_requests", "cache_blocks", "held_blocks", "block_tokens", "cache_bytes", "steps", "preemptions", "restored_blocks", "adapter_bytes", "adapter_loads")
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HELD_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOADS_FIELD_NUMBER: _ClassVar[int]
    running_requests: int
    waiting_requests: int
    cache_blocks: int
    held_blocks: int
    block_tokens: int
    cache_bytes: int
    steps: int
    preemptions: int
    restored_blocks: int
    adapter_bytes: int
    adapter_loads: int
    def __init__(self, running_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., cache_blocks: _Optional[int] = ..., held_blocks: _Optional[int] = ..., block_tokens: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., steps: _Optional[int] = ..., preemptions: _Optional[int] = ..., restored_blocks: _Optional[int] = ..., adapter_bytes: _Optional[int] = ..., adapter_loads: _Optional[int] = ...) -> None: ...
