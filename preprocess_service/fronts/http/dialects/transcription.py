"""Translates /v1/audio/transcriptions, both ways."""

import html
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field, WithJsonSchema
from pydantic_core import from_json

from preprocess_service.fronts.http.bodies import Refused, validate
from preprocess_service.fronts.http.errors import in_terms_of
from preprocess_service.fronts.http.front import Front
from preprocess_service.fronts.http.options import DecodingBody, require_one_output
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.v1.inputs_pb2 import MODALITY_AUDIO
from tandem.v1.outputs_pb2 import Output

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_TEXT_FIELDS = ("model", "language", "prompt")
_Granularity = Annotated[Any, Refused("only segments are timed", but=("segment",))]


class TranscriptionBody(DecodingBody):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    granularity: _Granularity = Field(None, alias="timestamp_granularities[]")
    stream: Annotated[Any, Refused("a transcription comes whole", but=(False,))] = None
    prompt: Annotated[Any, Refused("a transcription takes no hint", but=("",))] = None


async def transcribe(front: Front, request: web.Request) -> web.Response:
    caller = front.identify(request)
    translation, kind = await front.read_form(request, _read_transcription)
    message = translation.request
    with in_terms_of(translation.names):
        response = await front.catalog.find(message.model).generate(message, caller)
    return _transcript(response.outputs[0], kind)


def _read_transcription(form: Mapping[str, Any]) -> tuple[Translation, str]:
    """Also returns the format of the answer."""
    if not isinstance(upload := form.get("file"), web.FileField):
        raise FieldError("file", "is missing; send the audio as a file of a multipart form")
    # Of several granularities, the one that would be refused must not be lost.
    neutral = (("language", ""), ("timestamp_granularities[]", "segment"))
    fields = {name: _value(name, value) for name, value in form.items() if (name, value) not in neutral}
    if fields.get("response_format") in _TIMED_FORMATS:
        fields["return_timestamps"] = True
    body = validate(TranscriptionBody, fields)
    body.read_config(translation := Translation())
    require_one_output(translation, "a transcription has one text")
    request, config = translation.request, translation.request.config
    request.prompt.media.add(modality=MODALITY_AUDIO, data=upload.file.read())
    translation.names["prompt.media[0]"] = "file"
    if config.HasField("temperature") and not config.HasField("do_sample"):
        config.do_sample = config.temperature != 0
    return translation, body.response_format


def _transcript(output: Output, kind: str) -> web.Response:
    text = output.text.strip()
    if kind == "json":
        return web.json_response({"text": text})
    if kind == "verbose_json":
        segments = [
            {"id": index, "start": each.start_seconds, "end": each.end_seconds, "text": each.text}
            for index, each in enumerate(output.segments)
        ]
        return web.json_response({"text": text, "language": output.language, "segments": segments})
    if kind != "text":
        cues = ["WEBVTT"] if kind == "vtt" else []
        for number, each in enumerate(output.segments, 1):
            times = f"{_clock(each.start_seconds)} --> {_clock(each.end_seconds)}"
            words = " ".join(each.text.split())
            if kind == "vtt":
                cues.append(f"{times}\n{html.escape(words, quote=False)}")
            else:
                cues.append(f"{number}\n{times.replace('.', ',')}\n{words}")
        text = "\n\n".join(cues)
    return web.Response(text=text + "\n", headers={"X-Content-Type-Options": "nosniff"})


def _value(name: str, value: Any) -> Any:
    """A form has only text, so numbers and the like are read as JSON."""
    if isinstance(value, str) and name not in _TEXT_FIELDS:
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
