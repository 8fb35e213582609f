from tandem.v1 import config_pb2 as _config_pb2
from tandem.v1 import generation_pb2 as _generation_pb2
from tandem.v1 import inputs_pb2 as _inputs_pb2
from tandem.v1 import outputs_pb2 as _outputs_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EngineRequest(_message.Message):
    __slots__ = ("inputs", "config", "negative_inputs", "output", "request_id", "random_key", "traceparent", "adapter", "layout", "pooling", "sender")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RANDOM_KEY_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    inputs: _inputs_pb2.ProcessorInputs
    config: _config_pb2.GenerationConfig
    negative_inputs: _inputs_pb2.ProcessorInputs
    output: _outputs_pb2.OutputOptions
    request_id: str
    random_key: int
    traceparent: str
    adapter: str
    layout: AnswerLayout
    pooling: PoolingRequest
    sender: Sender
    def __init__(self, inputs: _Optional[_Union[_inputs_pb2.ProcessorInputs, _Mapping]] = ..., config: _Optional[_Union[_config_pb2.GenerationConfig, _Mapping]] = ..., negative_inputs: _Optional[_Union[_inputs_pb2.ProcessorInputs, _Mapping]] = ..., output: _Optional[_Union[_outputs_pb2.OutputOptions, _Mapping]] = ..., request_id: _Optional[str] = ..., random_key: _Optional[int] = ..., traceparent: _Optional[str] = ..., adapter: _Optional[str] = ..., layout: _Optional[_Union[AnswerLayout, _Mapping]] = ..., pooling: _Optional[_Union[PoolingRequest, _Mapping]] = ..., sender: _Optional[_Union[Sender, _Mapping]] = ...) -> None: ...

class Sender(_message.Message):
    __slots__ = ("id", "name", "weight", "max_priority")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    weight: float
    max_priority: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., weight: _Optional[float] = ..., max_priority: _Optional[int] = ...) -> None: ...

class PoolingRequest(_message.Message):
    __slots__ = ("inputs", "unpooled_tokens")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_inputs_pb2.ProcessorInputs]
    unpooled_tokens: int
    def __init__(self, inputs: _Optional[_Iterable[_Union[_inputs_pb2.ProcessorInputs, _Mapping]]] = ..., unpooled_tokens: _Optional[int] = ...) -> None: ...

class AnswerLayout(_message.Message):
    __slots__ = ("thought", "header", "triggers", "calls", "shown_token_ids")
    THOUGHT_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TRIGGERS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SHOWN_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    thought: Thought
    header: str
    triggers: _containers.RepeatedCompositeFieldContainer[CallTrigger]
    calls: str
    shown_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, thought: _Optional[_Union[Thought, _Mapping]] = ..., header: _Optional[str] = ..., triggers: _Optional[_Iterable[_Union[CallTrigger, _Mapping]]] = ..., calls: _Optional[str] = ..., shown_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Thought(_message.Message):
    __slots__ = ("opening", "closing", "sequel", "is_open")
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    SEQUEL_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    opening: str
    closing: str
    sequel: str
    is_open: bool
    def __init__(self, opening: _Optional[str] = ..., closing: _Optional[str] = ..., sequel: _Optional[str] = ..., is_open: bool = ...) -> None: ...

class CallTrigger(_message.Message):
    __slots__ = ("mark", "at_start", "grammar", "ends_output")
    MARK_FIELD_NUMBER: _ClassVar[int]
    AT_START_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    ENDS_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    mark: str
    at_start: bool
    grammar: str
    ends_output: bool
    def __init__(self, mark: _Optional[str] = ..., at_start: bool = ..., grammar: _Optional[str] = ..., ends_output: bool = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("handle", "submit", "cancel")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    handle: int
    submit: EngineRequest
    cancel: bool
    def __init__(self, handle: _Optional[int] = ..., submit: _Optional[_Union[EngineRequest, _Mapping]] = ..., cancel: bool = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("handle", "response", "failure", "last")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    handle: int
    response: _outputs_pb2.GenerateResponse
    failure: _generation_pb2.Failure
    last: bool
    def __init__(self, handle: _Optional[int] = ..., response: _Optional[_Union[_outputs_pb2.GenerateResponse, _Mapping]] = ..., failure: _Optional[_Union[_generation_pb2.Failure, _Mapping]] = ..., last: bool = ...) -> None: ...
