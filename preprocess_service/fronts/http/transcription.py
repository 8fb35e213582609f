"""Translates /v1/audio/transcriptions, both ways."""

import html
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web

from preprocess_service.fronts.http.fields import Fields
from preprocess_service.fronts.http.options import read_config
from tandem.errors import FieldError
from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.inputs_pb2 import MODALITY_AUDIO
from tandem.v1.outputs_pb2 import Output

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_TEXT_FIELDS = ("model", "language", "prompt")


def read_transcription(form: Mapping[str, Any]) -> tuple[GenerateRequest, str]:
    """Also returns the format of the answer."""
    if not isinstance(upload := form.get("file"), web.FileField):
        raise FieldError("file", "is missing; send the audio as a file of a multipart form")
    body = Fields({name: _value(name, value) for name, value in form.items() if name != "file"})
    request = GenerateRequest(model=body.take("model", str))
    request.prompt.media.add(modality=MODALITY_AUDIO, data=upload.file.read())
    kind = body.one_of("response_format", "json", "text", *_TIMED_FORMATS)
    config = request.config
    if body.left.get("language") == "":
        del body.left["language"]
    if kind in _TIMED_FORMATS:
        body.left["return_timestamps"] = True
    read_config(body, config)
    if config.num_return_sequences > 1:
        raise FieldError("num_return_sequences", "must be 1: a transcription has one text")
    if config.HasField("temperature") and not config.HasField("do_sample"):
        config.do_sample = config.temperature != 0
    for name, neutral in (("timestamp_granularities[]", "segment"), ("stream", False), ("prompt", "")):
        body.one_of(name, neutral)
    body.finish()
    return request, kind


def transcript(output: Output, kind: str) -> web.Response:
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
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
