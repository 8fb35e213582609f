"""Whisper's way of decoding: it finds the language, then hands each window of audio to another strategy."""

import dataclasses

import numpy as np

from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence import Sequence
from engine_service.options.resolve import Lengths
from engine_service.output.stream import FinishReason, Output, Segment
from engine_service.request.forward import Forward, Steps
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.speech.controls import Speech
from engine_service.speech.timestamps import FRAMES_A_ROW, SECONDS_A_FRAME, TimestampRules, split_segments
from tandem.errors import FieldError

# After these the audio goes on; any other reason ends the request.
_WINDOW_ENDS = (FinishReason.EOS, FinishReason.LENGTH)


class Transcriber:
    """The request's prompt is the start token and any forced prefix; its source spans all of the audio."""

    def __init__(self, speech: Speech, request: Request, inner: Strategy) -> None:
        source, wanted = request.prompt.source, request.options.transcription
        assert source is not None and wanted is not None
        self._speech, self._inner = speech, inner
        self._language = speech.language_code(wanted) or speech.language_among(request.prompt.tokens)
        self._translate = wanted.translate
        self._is_encoded = source.is_encoded
        self._frames = speech.window_frames if source.is_encoded else source.spans[0].data.shape[1]
        self._is_long = self._frames > speech.window_frames
        self.has_timestamps = wanted.return_timestamps or self._is_long
        if self.has_timestamps and request.options.num_return_sequences > 1:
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
        language = self._language or (yield from self._detect_language(probe))
        request.output(0).delta().language = language
        request.usage.prompt_tokens = 0

        head = [
            start,
            *self._speech.control_tokens(language, translate=self._translate, timestamps=self.has_timestamps),
        ]
        tokens = [start, *prefix] if self._speech.has_controls(prefix) else [*head, *prefix]
        first = self._part(request, window, tokens, 0)
        first.draws = request.draws
        if self.has_timestamps:
            yield from self._decode_segments(request, first, head, language)
            return
        # One window and nothing to take back, so its tokens stream as they come.
        first.outputs, first.unsent = request.outputs, request.unsent
        yield from self._decode(request, first)
        # What the outputs follow, should they be run again for their hidden states.
        request.prompt = first.prompt
        for output in request.outputs.values():
            output.delta().language = language

    def _decode_segments(self, request: Request, part: Request, head: list[int], language: str) -> Steps[None]:
        """Decodes `part`, and then each further window from the prompt `head`, until the audio ends."""
        seek = 0
        while True:
            next_draws = part.draws.next_round()
            request.output(0).delta().language = language
            yield from self._decode(request, part)
            result = part.output(0)
            seek += self._send_segments(request, result, seek)
            if seek >= self._frames or result.finish_reason not in _WINDOW_ENDS or self._is_encoded:
                break
            part = self._part(request, self._window(request.prompt, seek), head, seek)
            part.draws = next_draws
        request.output(0).finish(result.finish_reason or FinishReason.LENGTH, None if self._is_long else result.score)

    def _decode(self, request: Request, part: Request) -> Steps[None]:
        yield from self._inner(part)
        assert part.prompt.source is not None
        for prompt in (part.prompt, part.prompt.source):
            request.usage.prompt_tokens += len(prompt.tokens)
            request.usage.cached_tokens += prompt.cached_tokens or 0
        request.sequences.release()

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
        least, most = options.min_new_tokens, options.max_new_tokens
        if least is None:
            least = max(options.min_length - len(tokens), 0)
        if most is None:
            most = options.max_length or room
        most = min(most, room)
        if negative is not None:
            negative = dataclasses.replace(negative, tokens=tokens, source=self._window(negative, seek))
        part = request.derive(
            prompt=dataclasses.replace(request.prompt, tokens=tokens, source=window),
            lengths=Lengths(least, most, most),
            negative=negative,
        )
        if self.has_timestamps:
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
        is_last = result.finish_reason not in _WINDOW_ENDS
        cuts, covered = split_segments(tokens, first_timestamp, frames, keep_rest=is_last)
        for cut in cuts:
            before = len(output.delta().text)
            for at in range(cut.first, cut.end):
                hidden = tokens[at] >= first_timestamp and not request.output_options.keep_special_tokens
                output.emit(tokens[at], result.logprobs[at] if result.logprobs else None, as_text=not hidden)
            text = output.flush_text()[before:].decode(errors="replace")
            segment = Segment(_seconds(seek + cut.start_frame), _seconds(seek + cut.end_frame), text)
            output.delta().segments.append(segment)
        # A window that ends where it began would be decoded for ever.
        return covered or frames


def _seconds(frame: int) -> float:
    return round(frame * SECONDS_A_FRAME, 2)
