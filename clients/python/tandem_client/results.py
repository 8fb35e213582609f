"""What calls return."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tandem.v1 import inputs_pb2
from tandem.v1 import outputs_pb2 as pb
from tandem.v1.embeddings_pb2 import MODEL_TASK_EMBED, MODEL_TASK_RERANK
from tandem.v1.generation_pb2 import GetModelInfoResponse
from tandem_client.config import config_as_keywords

ByLayer = dict[int, NDArray[np.float32]]


class FinishReason(StrEnum):
    EOS = "eos"
    LENGTH = "length"
    STOP_STRING = "stop_string"
    TIME = "time"
    CRITERION = "criterion"
    CAPACITY = "capacity"
    TOOL_CALLS = "tool_calls"


class DecodingMode(StrEnum):
    GREEDY = "greedy"
    SAMPLE = "sample"
    BEAM_SEARCH = "beam_search"
    BEAM_SAMPLE = "beam_sample"
    ASSISTED = "assisted"
    CUSTOM = "custom"


@dataclass(slots=True)
class Logprob:
    id: int
    logprob: float
    # Bytes, because a token can hold part of a character.
    piece: bytes
    # The likeliest tokens at this place.
    top: list["Logprob"] = field(default_factory=list)


@dataclass(slots=True)
class Word:
    start_seconds: float
    end_seconds: float
    # With the space before it, and its punctuation.
    text: str


@dataclass(slots=True)
class Segment:
    start_seconds: float
    end_seconds: float
    text: str
    token_ids: list[int] = field(default_factory=list, compare=False)
    # With return_timestamps="word": when each token ends, and the words that they make.
    token_timestamps: list[float] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    # The rest is about the window that it was decoded in. The last three are measured if any threshold is set.
    window_start_seconds: float = field(default=0.0, compare=False)
    temperature: float = field(default=0.0, compare=False)
    avg_logprob: float | None = field(default=None, compare=False)
    compression_ratio: float | None = field(default=None, compare=False)
    no_speech_prob: float | None = field(default=None, compare=False)


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    # A JSON object.
    arguments: str


@dataclass(slots=True)
class ToolCallFragment:
    # Which of the output's calls this belongs to. Only a call's first fragment has its id and its name.
    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Output:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    # None while the output is still growing.
    finish_reason: FinishReason | None = None
    score: float | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    # These two stay empty unless separate_reasoning and tool_call_fragments ask for them.
    reasoning: str = ""
    tool_call_fragments: list[ToolCallFragment] = field(default_factory=list)
    # If asked for: [rows, hidden_size], [heads, rows, rows] and [heads, rows, source tokens].
    # The rows are the prompt's tokens, and all but the last of token_ids.
    hidden_states: ByLayer = field(default_factory=dict, compare=False)
    attentions: ByLayer = field(default_factory=dict, compare=False)
    cross_attentions: ByLayer = field(default_factory=dict, compare=False)


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    truncated_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(slots=True)
class Timings:
    preprocess_seconds: float = 0.0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass(slots=True)
class Result:
    """An answer or, in a stream, what is new. The last chunk alone has usage, timings, mode and config."""

    request_id: str = ""
    outputs: list[Output] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    timings: Timings = field(default_factory=Timings)
    mode: DecodingMode | None = None
    # The options in force, as keywords.
    config: dict[str, Any] = field(default_factory=dict)
    encoder_hidden_states: ByLayer = field(default_factory=dict, compare=False)
    encoder_attentions: ByLayer = field(default_factory=dict, compare=False)

    @property
    def first(self) -> Output:
        """Output 0, whose fields the properties below give. Empty if a chunk has nothing for it."""
        return next((output for output in self.outputs if output.index == 0), None) or Output(0)

    @property
    def text(self) -> str:
        return self.first.text

    @property
    def token_ids(self) -> list[int]:
        return self.first.token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.first.finish_reason

    @property
    def logprobs(self) -> list[Logprob]:
        return self.first.logprobs

    @property
    def segments(self) -> list[Segment]:
        return self.first.segments

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.first.tool_calls

    @property
    def hidden_states(self) -> ByLayer:
        return self.first.hidden_states

    @property
    def attentions(self) -> ByLayer:
        return self.first.attentions

    @property
    def cross_attentions(self) -> ByLayer:
        return self.first.cross_attentions

    @property
    def reasoning(self) -> str:
        return self.first.reasoning

    @property
    def tool_call_fragments(self) -> list[ToolCallFragment]:
        return self.first.tool_call_fragments


@dataclass(slots=True)
class ModelInfo:
    model: str
    revision: str
    is_encoder_decoder: bool
    context_length: int
    vocab_size: int
    hidden_size: int
    bos_token_id: int | None
    modalities: list[str]
    defaults: dict[str, Any]
    runtime: dict[str, str]
    plugins: list[str]
    fingerprint: str
    deterministic: bool
    weights_digest: str = ""
    # Every name that the server can answer for.
    models: list[str] = field(default_factory=list)
    # "generate", "embed" or "rerank".
    task: str = "generate"
    embedding_size: int = 0
    # Each is also a name for `model`.
    adapters: list[str] = field(default_factory=list)


_FINISH_REASONS = {pb.FinishReason.Value(f"FINISH_REASON_{reason.name}"): reason for reason in FinishReason}
_MODES = {pb.DecodingMode.Value(f"DECODING_MODE_{mode.name}"): mode for mode in DecodingMode}
_MODALITIES = {code: name.removeprefix("MODALITY_").lower() for name, code in inputs_pb2.Modality.items()}
_Record = TypeVar("_Record", Word, ToolCall, ToolCallFragment, Usage, Timings)


def read_result(response: pb.GenerateResponse) -> Result:
    result = Result(response.request_id, [_output(output) for output in response.outputs])
    result.prompt_logprobs = [_logprob(entry) for entry in response.prompt_logprobs]
    if response.HasField("timings"):
        result.usage, result.timings = _record(Usage, response.usage), _record(Timings, response.timings)
        result.mode, result.config = _MODES.get(response.mode), config_as_keywords(response.config)
        result.encoder_hidden_states = _by_layer(response.encoder_hidden_states)
        result.encoder_attentions = _by_layer(response.encoder_attentions)
    return result


def read_usage(usage: pb.Usage) -> Usage:
    return _record(Usage, usage)


def read_info(info: GetModelInfoResponse) -> ModelInfo:
    values = {each.name: getattr(info, each.name) for each in fields(ModelInfo)}
    values |= {
        "bos_token_id": info.bos_token_id if info.HasField("bos_token_id") else None,
        "modalities": [_MODALITIES.get(code, str(code)) for code in info.modalities],
        "defaults": config_as_keywords(info.defaults),
        "runtime": dict(sorted(info.runtime.items())),
        "plugins": list(info.plugins),
        "models": list(info.models),
        "adapters": list(info.adapters),
        "task": {MODEL_TASK_EMBED: "embed", MODEL_TASK_RERANK: "rerank"}.get(info.task, "generate"),
    }
    return ModelInfo(**values)


def _output(output: pb.Output) -> Output:
    return Output(
        index=output.index,
        text=output.text,
        token_ids=list(output.token_ids),
        finish_reason=_FINISH_REASONS.get(output.finish_reason),
        score=output.score if output.HasField("score") else None,
        logprobs=[_logprob(entry) for entry in output.logprobs],
        segments=[_segment(segment) for segment in output.segments],
        language=output.language or None,
        tool_calls=[_record(ToolCall, call) for call in output.tool_calls],
        reasoning=output.reasoning,
        tool_call_fragments=[_record(ToolCallFragment, each) for each in output.tool_call_fragments],
        hidden_states=_by_layer(output.hidden_states),
        attentions=_by_layer(output.attentions),
        cross_attentions=_by_layer(output.cross_attentions),
    )


def _by_layer(tensors: Any) -> ByLayer:
    return {each.layer: np.frombuffer(each.values.data, "<f4").reshape(each.values.shape).copy() for each in tensors}


def _segment(message: pb.Segment) -> Segment:
    segment = Segment(message.start_seconds, message.end_seconds, message.text, list(message.token_ids))
    segment.token_timestamps = list(message.token_timestamps)
    segment.words = [_record(Word, word) for word in message.words]
    segment.window_start_seconds, segment.temperature = message.window_start_seconds, message.temperature
    if message.HasField("avg_logprob"):
        segment.avg_logprob, segment.compression_ratio = message.avg_logprob, message.compression_ratio
        segment.no_speech_prob = message.no_speech_prob
    return segment


def _logprob(entry: pb.TokenLogprobs) -> Logprob:
    top = [Logprob(other.id, other.logprob, other.piece) for other in entry.top]
    return Logprob(entry.token.id, entry.token.logprob, entry.token.piece, top)


def _record(kind: type[_Record], message: Any) -> _Record:
    return kind(*(getattr(message, each.name) for each in fields(kind)))
