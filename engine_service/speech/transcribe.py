"""Whisper's way of decoding: it finds the language, then hands each window of audio to another strategy."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence import Sequence
from engine_service.options.options import Transcription
from engine_service.options.resolve import Lengths
from engine_service.output.stream import FinishReason, Output, Segment
from engine_service.request.forward import Forward, Steps
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.speech.timestamps import FRAMES_A_ROW, SECONDS_A_FRAME, TimestampRules, split_segments
from tandem.errors import FieldError

# After these the audio goes on; any other reason ends the request.
_WINDOW_ENDS = (FinishReason.EOS, FinishReason.LENGTH)


@dataclass(frozen=True)
class Speech:
    """A speech model's control tokens."""

    window_frames: int
    # By code, such as "en". Empty for a model of English alone.
    languages: dict[str, int]
    tasks: dict[str, int]
    no_timestamps: int
    latest_first_timestamp: int | None

    @staticmethod
    def from_settings(settings: dict[str, Any], window_frames: int) -> "Speech":
        known = settings.get("lang_to_id", {}) if settings.get("is_multilingual", True) else {}
        languages = {token.strip("<|>"): index for token, index in known.items()}
        latest = settings.get("max_initial_timestamp_index")
        return Speech(
            window_frames, languages, settings.get("task_to_id", {}), settings["no_timestamps_token_id"], latest
        )

    def language_code(self, wanted: Transcription) -> str | None:
        """None if it is to be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if wanted.translate and not self.languages:
            raise FieldError("config.transcription.translate", "is set, but this model knows only English")
        if wanted.language is None:
            return None if self.languages else "en"
        name = wanted.language.lower().strip("<|>")
        code: str = TO_LANGUAGE_CODE.get(name, name)
        if code not in (known := self.languages or ["en"]):
            raise FieldError("config.transcription.language", f"got {name[:40]!r}; must be one of {' '.join(known)}")
        return code

    def control_tokens(self, language: str, *, translate: bool, timestamps: bool) -> list[int]:
        task = self.tasks["translate" if translate else "transcribe"] if self.languages else None
        tokens = [] if task is None else [self.languages[language], task]
        return tokens if timestamps else [*tokens, self.no_timestamps]


class Transcriber:
    """The request's prompt is the start token and any forced prefix; its source spans all of the audio."""

    def __init__(self, speech: Speech, request: Request, inner: Strategy) -> None:
        self._speech, self._inner = speech, inner
        self._wanted = request.options.transcription or Transcription()
        self._language = speech.language_code(self._wanted)
        source = request.prompt.source
        assert source is not None
        self._frames = speech.window_frames if source.is_encoded else source.spans[0].data.shape[1]
        self._is_long = self._frames > speech.window_frames
        self._timestamps = self._wanted.return_timestamps or self._is_long
        # A prefix that has control tokens of its own is taken whole, as transformers takes decoder_input_ids.
        controls = {*speech.languages.values(), *speech.tasks.values(), speech.no_timestamps}
        self._is_controlled = not controls.isdisjoint(request.prompt.tokens)
        if self._is_controlled and (self._wanted.language is not None or self._wanted.translate):
            raise FieldError("config.transcription", "cannot be combined with a decoder prefix that has control tokens")
        if self._timestamps and request.options.num_return_sequences > 1:
            problem = "must be 1 with timestamps, which audio longer than one window needs"
            raise FieldError("config.num_return_sequences", f"got {request.options.num_return_sequences}; {problem}")
        if request.output_options.prompt_logprobs is not None:
            raise FieldError("output.prompt_logprobs", "is set, but a speech model's prompt is not scored")
        if request.prompt.positions:
            raise FieldError("inputs.encoder_decoder.decoder_position_ids", "are set, but a speech model takes none")

    def __call__(self, request: Request) -> Steps[None]:
        start, *prefix = request.prompt.tokens
        window = self._window(request.prompt, 0)
        # While this sequence lives, so does the encoder's result for the first window.
        probe = request.sequences.open(
            request.host.lane, dataclasses.replace(request.prompt, tokens=[start], source=window)
        )
        given = (code for code, token in self._speech.languages.items() if token in prefix)
        language = self._language or next(given, None) or (yield from self._detect_language(probe))
        controls = self._speech.control_tokens(language, translate=self._wanted.translate, timestamps=self._timestamps)
        head = [start] if self._is_controlled else [start, *controls]
        request.usage.prompt_tokens = 0
        seek, draws = 0, request.draws
        while True:
            part = self._part(request, window, head + prefix, seek)
            part.draws, draws = draws, draws.next_round()
            if not self._timestamps:
                # One window and nothing to take back, so its tokens stream as they come.
                part.outputs, part.unsent = request.outputs, request.unsent
            request.output(0).delta().language = language
            yield from self._inner(part)
            request.usage.prompt_tokens += len(part.prompt.tokens) + len(window.tokens)
            request.usage.cached_tokens += (part.prompt.cached_tokens or 0) + (window.cached_tokens or 0)
            request.sequences.release()
            if not self._timestamps:
                for output in request.outputs.values():
                    output.delta().language = language
                return
            result = part.output(0)
            seek += self._send_segments(request, result, seek)
            if seek >= self._frames or result.finish_reason not in _WINDOW_ENDS or window.is_encoded:
                break
            window, head, prefix = self._window(request.prompt, seek), [start, *controls], []
        request.output(0).finish(result.finish_reason or FinishReason.LENGTH, None if self._is_long else result.score)

    def _window(self, prompt: Prompt, seek: int) -> Prompt:
        source, size = prompt.source, self._speech.window_frames
        assert source is not None
        if source.is_encoded:
            return dataclasses.replace(source)
        frames = source.spans[0].data[:, seek : seek + size]
        frames = np.pad(frames, ((0, 0), (0, size - frames.shape[1])))
        rows = size // FRAMES_A_ROW
        return dataclasses.replace(source, tokens=[0] * rows, spans=[Span(0, rows, frames, is_media=True)])

    def _detect_language(self, probe: Sequence) -> Steps[str]:
        logits = yield Forward([probe])
        languages = self._speech.languages
        return list(languages)[int(logits[0, list(languages.values())].argmax())]

    def _part(self, request: Request, window: Prompt, tokens: list[int], seek: int) -> Request:
        """The request for one window. As in transformers, max_length does not count the control tokens."""
        options, negative = request.options, request.negative
        room = request.host.lane.context_length - len(tokens)
        if room < 1:
            raise FieldError("inputs.encoder_decoder.decoder_prompt_token_ids", "leave no room for the control tokens")
        asked = options.max_new_tokens if options.max_new_tokens is not None else options.max_length or room
        least = (
            options.min_new_tokens if options.min_new_tokens is not None else max(options.min_length - len(tokens), 0)
        )
        if negative is not None:
            negative = dataclasses.replace(negative, tokens=tokens, source=self._window(negative, seek))
        part = request.derive(
            prompt=dataclasses.replace(request.prompt, tokens=tokens, source=window),
            lengths=Lengths(least, min(asked, room), min(asked, room)),
            negative=negative,
        )
        if self._timestamps:
            end_of_text = min(options.eos_token_id or (request.prompt.tokens[0] - 1,))
            speech = self._speech
            rules = TimestampRules(len(tokens), end_of_text, speech.no_timestamps, speech.latest_first_timestamp)
            part.processors = [rules, *request.processors]
        return part

    def _send_segments(self, request: Request, result: Output, seek: int) -> int:
        """Sends the window's finished segments, and returns how many frames they cover."""
        first_timestamp, output = self._speech.no_timestamps + 1, request.output(0)
        frames = min(self._frames - seek, self._speech.window_frames)
        tokens = result.tokens[:-1] if result.finish_reason is FinishReason.EOS else result.tokens
        cuts, covered = split_segments(
            tokens, first_timestamp, frames, keep_rest=result.finish_reason not in _WINDOW_ENDS
        )
        for cut in cuts:
            before = len(output.delta().text)
            for at in range(cut.first, cut.end):
                hidden = tokens[at] >= first_timestamp and not request.output_options.keep_special_tokens
                output.emit(tokens[at], result.logprobs[at] if result.logprobs else None, as_text=not hidden)
            text = output.flush_text()[before:].decode(errors="replace")
            times = (round((seek + frame) * SECONDS_A_FRAME, 2) for frame in (cut.start_frame, cut.end_frame))
            output.delta().segments.append(Segment(next(times), next(times), text))
        # A window that ends where it began would be decoded for ever.
        return covered or frames
