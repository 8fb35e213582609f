"""Whisper's way of decoding: it finds the language, has the windows decoded, and sends their segments."""

import copy
from collections.abc import Callable, Iterator

from engine_service.options.options import Options
from engine_service.output.stream import FinishReason, Segment
from engine_service.request.forward import Steps
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.speech.alignment import HeadWatcher, join_words
from engine_service.speech.controls import Speech
from engine_service.speech.quality import has_thresholds
from engine_service.speech.recording import Recording
from engine_service.speech.timestamps import SECONDS_A_FRAME, Cut
from engine_service.speech.together import side_by_side
from engine_service.speech.windows import Decoded, WindowDecoder
from tandem.errors import FieldError

# How many pieces of a recording are decoded at once, and how many beams they may have between them.
_MOST_PIECES, _MOST_BEAMS = 16, 80


class Transcriber:
    def __init__(
        self,
        speech: Speech,
        request: Request,
        recording: Recording,
        strategy_for: Callable[[Options], Strategy],
        watcher: HeadWatcher | None,
    ) -> None:
        """`strategy_for` gives what decodes one window. With a `watcher`, tokens are timed."""
        wanted = request.options.transcription
        assert wanted is not None
        self._speech, self._request, self._recording = speech, request, recording
        self._windows = WindowDecoder(speech, request, recording, strategy_for, watcher)
        is_judged = has_thresholds(wanted) or wanted.temperatures or wanted.skip_silence
        # Otherwise it is one window, whose tokens are sent as they come.
        self.has_segments = bool(self._windows.has_timestamps or recording.is_long or watcher or is_judged)
        self._latest: Decoded | None = None
        if self.has_segments and (count := request.options.num_return_sequences) > 1:
            problem = "must be 1 with timestamps, thresholds, temperatures, skip_silence or more than a window of audio"
            raise FieldError("config.num_return_sequences", f"got {count}; {problem}")
        if wanted.skip_silence and recording.is_encoded:
            raise FieldError("config.transcription.skip_silence", "is set, but an encoder's result cannot be heard")
        if request.output_options.prompt_logprobs is not None:
            raise FieldError("output.prompt_logprobs", "is set, but a speech model's prompt is not scored")
        if request.prompt.positions:
            raise FieldError("inputs.encoder_decoder.decoder_position_ids", "are set, but a speech model takes none")

    def __call__(self, request: Request) -> Steps[None]:
        windows = self._windows
        request.usage.prompt_tokens = 0
        first = next(filter(None, map(windows.first_window, self._stretches())), None)
        if windows.language is None and first is not None:
            yield from windows.detect_language(first)
        request.output(0).delta().language = windows.language or ""
        if not self.has_segments:
            # What the outputs follow, should they be run again for their hidden states.
            request.prompt = yield from windows.stream()
            for output in request.outputs.values():
                output.delta().language = windows.language or ""
            return
        if windows.is_split:
            pieces = map(self._decode_piece, self._stretches())
            yield from side_by_side(pieces, self._pieces_at_once(), lambda piece: all(map(self._send, piece)))
        else:
            yield from windows.decode(range(self._recording.frames), request.draws, self._send)
        output, result = request.output(0), self._latest.result if self._latest else None
        output.delta().language = windows.language or ""
        if result is None:
            output.finish(FinishReason.EOS)
        else:
            output.finish(
                result.finish_reason or FinishReason.LENGTH, None if self._recording.is_long else result.score
            )

    def _stretches(self) -> Iterator[range]:
        return self._recording.pieces() if self._windows.is_split else iter([range(self._recording.frames)])

    def _pieces_at_once(self) -> int:
        """They leave half of the cache to other requests."""
        lane, beams = self._request.host.lane, self._request.options.num_beams
        assert lane.encoder is not None
        blocks = lane.encoder.most_blocks() + beams * lane.most_blocks() // 4
        return max(min(_MOST_PIECES, _MOST_BEAMS // beams, lane.pool.capacity // 2 // blocks), 1)

    def _decode_piece(self, frames: range) -> Steps[list[Decoded]]:
        """Each draws as it would alone, so that none depends on how far the others have come."""
        found: list[Decoded] = []
        yield from self._windows.decode(frames, copy.deepcopy(self._request.draws), found.append)
        return found

    def _send(self, decoded: Decoded) -> bool:
        """Returns whether the audio goes on."""
        self._latest, request, result = decoded, self._request, decoded.result
        output, shown = request.output(0), request.output_options
        output.delta().language = self._windows.language or ""
        for cut in decoded.cuts:
            before = len(output.delta().text)
            for at in range(cut.first, cut.end):
                is_hidden = result.tokens[at] > self._speech.no_timestamps and not shown.keep_special_tokens
                logprobs = result.logprobs[at] if result.logprobs and shown.logprobs is not None else None
                output.emit(result.tokens[at], logprobs, as_text=not is_hidden)
            text = output.flush_text()[before:].decode(errors="replace")
            output.delta().segments.append(self._segment(decoded, cut, text))
        return not decoded.is_last

    def _segment(self, decoded: Decoded, cut: Cut, text: str) -> Segment:
        def seconds(frame: int) -> float:
            return round((decoded.frames.start + frame) * SECONDS_A_FRAME, 2)

        tokens, vocabulary = decoded.result.tokens[cut.first : cut.end], self._request.host.vocabulary
        # A token begins where the one before it ends.
        times = [seconds(frame) for frame in (0, *decoded.token_frames)][cut.first : cut.end + 1]
        spoken = (
            (vocabulary.pieces[token], start, end)
            for token, start, end in zip(tokens, times, times[1:], strict=False)
            if token < self._speech.no_timestamps and token not in vocabulary.special_ids
        )
        return Segment(
            seconds(cut.start_frame),
            seconds(cut.end_frame),
            text,
            token_ids=tokens,
            token_timestamps=times[1:],
            words=join_words(spoken, self._windows.written_language),
            window_start_seconds=seconds(0),
            temperature=decoded.temperature,
            **(decoded.quality._asdict() if decoded.quality else {}),
        )
