"""Validates a request to a speech model, and gives it Whisper's way of decoding."""

import math
from collections.abc import Callable

from engine_service.loop.alignment_heads import AlignmentHeads
from engine_service.options.options import Options
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.resources import Resources
from engine_service.speech.controls import Speech
from engine_service.speech.recording import Recording
from engine_service.speech.transcribe import Transcriber
from tandem.errors import FieldError
from tandem.v1.engine_pb2 import EngineRequest


class SpeechIntake:
    def __init__(self, resources: Resources, speech: Speech) -> None:
        self._speech, self._is_split = speech, resources.settings.tensor_parallel > 1
        self._heads = AlignmentHeads(resources.main.model.decoder, speech.alignment_heads)

    def accept(
        self, message: EngineRequest, request: Request, strategy_for: Callable[[Options], Strategy]
    ) -> Transcriber:
        wanted, source = request.options.transcription, request.prompt.source
        assert wanted is not None and source is not None
        if wanted.return_token_timestamps and self._is_split:
            problem = "is set, but under --tensor-parallel no rank has all the heads"
            raise FieldError("config.transcription.return_token_timestamps", problem)
        if wanted.temperatures and message.config.temperature not in (0, 1):
            raise FieldError("config.temperature", "cannot be combined with temperatures")
        options = request.options
        if options.custom_generate is not None and options.num_beams > 1 and any(wanted.temperatures or ()):
            problem = "has one above 0, which would take the beams from custom_generate"
            raise FieldError("config.transcription.temperatures", problem)
        recording = Recording(source, self._speech.window_frames, _seconds(message))
        watcher = self._heads if wanted.return_token_timestamps else None
        return Transcriber(self._speech, request, recording, strategy_for, watcher)


def _seconds(message: EngineRequest) -> float | None:
    item = next(iter(message.inputs.encoder_decoder.encoder_multi_modal_data), None)
    if item is None or not item.HasField("seconds"):
        return None
    if not 0 < item.seconds < math.inf:
        field = "inputs.encoder_decoder.encoder_multi_modal_data[0].seconds"
        raise FieldError(field, f"got {item.seconds}; must be above 0")
    return item.seconds
