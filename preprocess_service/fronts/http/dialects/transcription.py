"""Translates /v1/audio/transcriptions and /v1/audio/translations, both ways."""

import html
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from grpc import StatusCode
from pydantic import Field, WithJsonSchema
from pydantic_core import from_json

from preprocess_service.fronts.http.bodies import Json, Refused, validate
from preprocess_service.fronts.http.errors import Failure
from preprocess_service.fronts.http.front import Front, NamedModel, off_loop
from preprocess_service.fronts.http.options import DecodingBody, require_one_output
from preprocess_service.fronts.http.parsing import check_texts
from preprocess_service.fronts.http.running import Answer, Piece, run
from preprocess_service.fronts.http.translation import Translation
from preprocess_service.fronts.http.uploads import Form
from tandem.errors import FieldError, RequestError
from tandem.options.keywords import TRANSCRIPTION
from tandem.security.keys import Caller
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.inputs_pb2 import MODALITY_AUDIO
from tandem.v1.outputs_pb2 import FINISH_REASON_CAPACITY, Output, Segment

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_TEXT_FIELDS = ("model", "language", "prompt", "initial_prompt")
_GRANULARITIES = "timestamp_granularities[]"
# They apply in place of the model's.
_THRESHOLDS = {"compression_ratio_threshold": 2.4, "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class TranscriptionBody(DecodingBody):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    granularities: Annotated[list[Literal["segment", "word"]], Field(alias=_GRANULARITIES)] = []
    stream: Annotated[bool, Field(strict=False)] = False
    prompt: str = Field("", description="Sets initial_prompt.")
    chunking_strategy: Literal["auto"] | None = Field(None, description="Sets split_at_silences.")
    include: Annotated[Any, Refused("verbose_json has each segment's avg_logprob")] = Field(None, alias="include[]")


async def transcribe(front: Front, request: web.Request, *, task: str | None = None) -> web.StreamResponse:
    caller = front.identify(request)
    translation, body = await front.read_form(request, caller, partial(_read_form, task=task))
    model = NamedModel(front.catalog, body.model)
    answer = _Transcript(translation, model, body)
    return await run(request, answer, model.pipeline, caller, front.max_answer_bytes)


async def translate_speech(front: Front, request: web.Request) -> web.StreamResponse:
    return await transcribe(front, request, task="translate")


def _read_form(form: Form, task: str | None) -> tuple[Translation, TranscriptionBody]:
    if not isinstance(audio := next((value for name, value in form if name == "file"), None), bytes):
        raise FieldError("file", "is missing; send the audio as a file of a multipart form")
    body = validate(TranscriptionBody, _fields(form, task))
    if body.stream and body.response_format not in ("json", "text"):
        raise FieldError("stream", f"cannot be combined with the response_format {body.response_format}")
    translation = Translation()
    translation.names |= {f"config.transcription.{name}": name for name in TRANSCRIPTION}
    translation.names |= {"config.transcription.translate": "task", "prompt.media[0]": "file"}
    if ("return_timestamps", "word") in form:
        translation.names["config.transcription.return_token_timestamps"] = "return_timestamps"
    body.read_config(translation)
    require_one_output(translation, "a transcription has one text")
    for name, option, value in (
        ("prompt", "initial_prompt", body.prompt),
        ("chunking_strategy", "split_at_silences", body.chunking_strategy is not None),
        (_GRANULARITIES, "return_token_timestamps", "word" in body.granularities),
    ):
        if value:
            _set_by_other_name(translation, name, option, value)
    if translation.request.config.transcription.return_token_timestamps and body.response_format != "verbose_json":
        field = translation.names["config.transcription.return_token_timestamps"]
        raise FieldError(field, "asks for word times, which need the response_format verbose_json")
    _add_defaults(translation.request.config)
    translation.request.prompt.media.add(modality=MODALITY_AUDIO, data=audio)
    return translation, body


def _fields(form: Form, task: str | None) -> Json:
    check_texts(value for name, value in form if isinstance(value, str) and name not in _TEXT_FIELDS)
    fields = {name: _value(name, value) for name, value in form if (name, value) != ("language", "")}
    # The body lasts as long as its answer, and the request has its own copy of the audio.
    fields["file"] = b""
    if _GRANULARITIES in fields:
        fields[_GRANULARITIES] = [value for name, value in form if name == _GRANULARITIES]
    if fields.get("response_format") in _TIMED_FORMATS and fields.get("return_timestamps") != "word":
        fields["return_timestamps"] = True
    if task is not None and fields.setdefault("task", task) != task:
        raise FieldError("task", f"must be {task} at this path")
    return fields


def _value(name: str, value: Any) -> Any:
    """A form has only text, so numbers and the like are read as JSON."""
    if isinstance(value, str) and name not in _TEXT_FIELDS:
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


def _set_by_other_name(translation: Translation, name: str, option: str, value: Any) -> None:
    config = translation.request.config
    wanted = _transcription(config)
    if wanted.HasField(option) and getattr(wanted, option) != value:
        raise FieldError(name, f"cannot be combined with {option}")
    setattr(wanted, option, value)
    translation.names[f"config.transcription.{option}"] = name


def _transcription(config: GenerationConfig) -> Any:
    if not config.HasField("transcription"):
        config.transcription.use_default_task = config.transcription.use_default_timestamps = True
    return config.transcription


def _add_defaults(config: GenerationConfig) -> None:
    wanted = _transcription(config)
    # A plugin need not give the logprobs that the thresholds read, nor work without the beams that the fallback drops.
    is_judged = not config.HasField("custom_generate")
    for name, value in ({"skip_silence": True} | (_THRESHOLDS if is_judged else {})).items():
        if not wanted.HasField(name):
            setattr(wanted, name, value)
    if config.HasField("do_sample") or wanted.temperatures:
        return
    if is_judged and not config.temperature:
        wanted.temperatures[:] = _TEMPERATURES
    elif config.HasField("temperature"):
        config.do_sample = config.temperature != 0


class _Transcript(Answer):
    names_events = False

    def __init__(self, translation: Translation, model: NamedModel, body: TranscriptionBody) -> None:
        super().__init__(f"transcript-{uuid.uuid4().hex}", translation, model, stream=body.stream)
        self._format, self._wanted = body.response_format, translation.request.config.transcription
        self._sent: list[str] = []
        # Spaces that are sent only if more text follows.
        self._held = ""

    def events(self, piece: Piece) -> Iterable[Json]:
        for output in piece.response.outputs:
            _check_whole(output)
            text = self._held + output.text if self._sent else output.text.lstrip()
            delta = text.rstrip()
            self._held = text[len(delta) :]
            if delta:
                self._sent.append(delta)
                yield {"type": "transcript.text.delta", "delta": delta}

    def closing_events(self) -> Iterable[Json]:
        yield {"type": "transcript.text.done", "text": "".join(self._sent)}

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        yield failure.for_openai()

    def whole(self, pieces: list[Piece]) -> Json:
        (piece,) = pieces
        (output,) = piece.response.outputs
        _check_whole(output)
        answer: Json = {"text": output.text.strip()}
        if self._format == "verbose_json":
            answer |= {
                "task": "translate" if piece.response.config.transcription.translate else "transcribe",
                "language": output.language,
                "duration": piece.prompt.audio_seconds,
                "segments": [_segment(number, each) for number, each in enumerate(output.segments)],
            }
            if self._wanted.return_token_timestamps:
                answer["words"] = [
                    {"word": word.text.strip(), "start": word.start_seconds, "end": word.end_seconds}
                    for each in output.segments
                    for word in each.words
                ]
        return answer

    async def respond(self, pieces: list[Piece], size: int, max_bytes: int, caller: Caller) -> web.Response:
        if self._format.endswith("json"):
            return await super().respond(pieces, size, max_bytes, caller)
        text = await off_loop(lambda: _as_text(pieces[0].response.outputs[0], self._format), size, caller)
        return web.Response(text=text + "\n", headers={"X-Content-Type-Options": "nosniff"})


def _check_whole(output: Output) -> None:
    """These answers have no finish reason to tell of it."""
    if output.finish_reason == FINISH_REASON_CAPACITY:
        raise RequestError(StatusCode.RESOURCE_EXHAUSTED, "The engine's cache is too small to finish this transcript")


def _segment(number: int, segment: Segment) -> Json:
    measures = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    return {
        "id": number,
        "seek": round(segment.window_start_seconds * 100),
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "text": segment.text,
        "tokens": list(segment.token_ids),
    } | {name: getattr(segment, name) for name in measures}


def _as_text(output: Output, kind: str) -> str:
    _check_whole(output)
    if kind == "text":
        return output.text.strip()
    cues = ["WEBVTT"] if kind == "vtt" else []
    for number, each in enumerate(output.segments, 1):
        times = f"{_clock(each.start_seconds)} --> {_clock(each.end_seconds)}"
        words = " ".join(each.text.split())
        if kind == "vtt":
            cues.append(f"{times}\n{html.escape(words, quote=False)}")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{words}")
    return "\n\n".join(cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
