"""Decodes a stretch of a recording, window after window, as Whisper's generate() does."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from engine_service.cache.prompt import Prompt
from engine_service.options.options import Options
from engine_service.options.resolve import Lengths
from engine_service.output.stream import FinishReason, Output
from engine_service.request.draws import Draws
from engine_service.request.forward import Forward, Steps
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.speech.alignment import HeadWatcher, align
from engine_service.speech.controls import Speech
from engine_service.speech.quality import Quality, at_temperature, has_thresholds, measure
from engine_service.speech.recording import Recording
from engine_service.speech.timestamps import FRAMES_A_ROW, Cut, TimestampRules, split_segments
from engine_service.speech.together import SequenceShare
from tandem.errors import FieldError

# After these the audio goes on; any other reason ends the request.
_WINDOW_ENDS = (FinishReason.EOS, FinishReason.LENGTH)
# Text that took this temperature is too doubtful to prompt the next window.
_DOUBTFUL_TEMPERATURE = 0.5


@dataclass
class Decoded:
    """What was made of one window."""

    frames: range
    result: Output
    temperature: float
    quality: Quality | None
    cuts: list[Cut] = field(default_factory=list)
    # If asked for: the frame of the window at which each of the result's tokens ends.
    token_frames: list[int] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.result.finish_reason not in _WINDOW_ENDS


@dataclass
class _Stretch:
    """What one window leaves to the next."""

    options: Options
    draws: Draws
    # The initial prompt and the segments since, and whether they are to prompt the next window.
    history: list[int]
    conditions: bool


class Window:
    """Until it is released, the encoder's result stays in the cache."""

    def __init__(self, request: Request, frames: range, source: Prompt, watcher: HeadWatcher | None) -> None:
        self.frames, self.source = frames, watcher.source(source) if watcher else source
        self._request, self._watcher, self._sequences = request, watcher, SequenceShare(request.sequences)
        # The alignment needs the encoder's keys. Taking them now spares running it twice.
        lane = request.host.lane.tapped if watcher else request.host.lane
        assert lane is not None
        self._lane = lane
        self._sequences.open(lane, self.prompt(request.prompt.tokens[:1]))

    def prompt(self, tokens: list[int]) -> Prompt:
        return dataclasses.replace(self._request.prompt, tokens=tokens, source=self.source)

    def logits_after(self, tokens: list[int]) -> Steps[Tensor]:
        sequence = self._sequences.open(self._request.host.lane, self.prompt(tokens))
        logits = yield Forward([sequence])
        sequence.release()
        return logits[0]  # type: ignore[no-any-return]

    def token_frames(self, prompt: list[int], tokens: list[int], heard: int, filter_width: int) -> Steps[list[int]]:
        """When each token ends. The model never read the last, which gets the time of the one before."""
        if self._watcher is None or len(tokens) < 2:
            return [0] * len(tokens) if self._watcher else []
        watched = self._watcher.decoder(self.prompt(prompt + tokens[:-1]))
        yield Forward([self._sequences.open(self._lane, watched)])
        rows = max(heard // FRAMES_A_ROW, 1)
        firsts = align([head[len(prompt) :, :rows] for head in self._watcher.weights(watched)], filter_width)
        return [row * FRAMES_A_ROW for row in (*firsts, firsts[-1])]

    def release(self) -> None:
        self._sequences.release()


class WindowDecoder:
    """The request's prompt is the start token and any forced prefix; its source spans all of the audio."""

    def __init__(
        self,
        speech: Speech,
        request: Request,
        recording: Recording,
        strategy_for: Callable[[Options], Strategy],
        watcher: HeadWatcher | None,
    ) -> None:
        wanted = request.options.transcription
        assert wanted is not None
        self._speech, self._request, self._recording, self._wanted = speech, request, recording, wanted
        self._strategy_for, self._watcher = strategy_for, watcher
        self.is_split = bool(wanted.split_at_silences) and recording.is_long
        self.has_timestamps = bool(wanted.return_timestamps) or (recording.is_long and not self.is_split)
        self.language = speech.language_code(wanted) or speech.language_among(request.prompt.tokens)
        self._hint = speech.prompt_ids(wanted.initial_prompt or "")[-self._most_history :]
        # Opened to detect the language, and yet to be decoded.
        self._first: Window | None = None
        # Where the first window begins, which alone gets the request's decoder prefix.
        self._prefixed_at: int | None = None

    @property
    def written_language(self) -> str:
        return "en" if self._wanted.translate else self.language or "en"

    @property
    def _most_history(self) -> int:
        return self._request.host.lane.context_length // 2 - 1

    def first_window(self, frames: range) -> range | None:
        """The first window of these frames that is to be decoded."""
        for seek in frames[:: self._speech.window_frames]:
            window = range(seek, min(seek + self._speech.window_frames, frames.stop))
            if not (self._wanted.skip_silence and self._recording.is_silent(window)):
                return window
        return None

    def detect_language(self, frames: range) -> Steps[None]:
        self._first = self._open(frames)
        logits = yield from self._first.logits_after(self._request.prompt.tokens[:1])
        languages = self._speech.languages
        self.language = list(languages)[int(logits[list(languages.values())].argmax())]

    def stream(self) -> Steps[Prompt]:
        """For one window with nothing to take back: its tokens are sent as they come. Returns what they follow."""
        request, window = self._request, self._open(range(self._recording.frames))
        tokens = self._speech.preamble(self._hint) + self._head(has_prefix=True)
        part = self._part(window, tokens, request.options, request.draws)
        part.outputs, part.unsent = request.outputs, request.unsent
        yield from self._strategy_for(part.options)(part)
        self._count(part.prompt)
        return part.prompt

    def decode(self, frames: range, draws: Draws, send: Callable[[Decoded], object]) -> Steps[None]:
        stretch = _Stretch(self._request.options, draws, [*self._hint], bool(self._wanted.condition_on_prev_tokens))
        while (own := self.first_window(frames)) is not None:
            window = self._open(own)
            before = stretch.history[-self._most_history :] if stretch.conditions else self._hint
            preamble = self._speech.preamble(before)
            tokens = preamble + self._head(has_prefix=own.start == self._prefixed_at)
            decoded = yield from self._best_attempt(window, tokens, len(preamble), stretch)
            covered = len(own)
            if not (decoded.quality and decoded.quality.has_no_speech(self._wanted)):
                covered = self._cut(decoded, stretch.history)
                heard = min(self._recording.heard_frames, frames.stop) - own.start
                found = window.token_frames(tokens, decoded.result.tokens, heard, self._speech.median_filter_width)
                decoded.token_frames = yield from found
            window.release()
            send(decoded)
            if decoded.is_last or self._recording.is_encoded:
                return
            is_sure = decoded.temperature < _DOUBTFUL_TEMPERATURE
            stretch.conditions = bool(self._wanted.condition_on_prev_tokens) and is_sure
            frames = range(own.start + covered, frames.stop)

    def _open(self, frames: range) -> Window:
        if (window := self._first) is not None and window.frames == frames:
            self._first = None
            return window
        if self._prefixed_at is None:
            self._prefixed_at = frames.start
        source = self._recording.window(frames, pads_with_silence=self.is_split)
        return Window(self._request, frames, source, self._watcher)

    def _head(self, *, has_prefix: bool) -> list[int]:
        start, *prefix = self._request.prompt.tokens
        if has_prefix and self._speech.has_controls(prefix):
            return [start, *prefix]
        assert self.language is not None
        translate, timestamps = self._wanted.translate, self.has_timestamps
        controls = self._speech.control_tokens(self.language, translate=translate, timestamps=timestamps)
        return [start, *controls, *(prefix if has_prefix else ())]

    def _best_attempt(self, window: Window, tokens: list[int], start_at: int, stretch: _Stretch) -> Steps[Decoded]:
        """The first that passes the thresholds, or else the last. `start_at` is the place of the start token."""
        wanted, no_speech_prob = self._wanted, None
        if has_thresholds(wanted):
            logits = yield from window.logits_after(tokens[: start_at + 1])
            no_speech_prob = float(logits.softmax(-1)[self._speech.no_speech])
        for temperature in wanted.temperatures or (None,):
            if temperature is not None:
                # As in transformers, the beams do not come back once a window has been sampled.
                stretch.options = at_temperature(stretch.options, temperature)
            options, draws = stretch.options, stretch.draws
            stretch.draws = draws.next_round()
            part = self._part(window, tokens, options, draws)
            yield from self._strategy_for(options)(part)
            part.sequences.release()
            result = part.output(0)
            quality = None if no_speech_prob is None else measure(result, part.host.vocab_size, no_speech_prob)
            decoded = Decoded(window.frames, result, options.temperature if options.samples else 0.0, quality)
            if decoded.is_last or quality is None or not quality.is_poor(wanted) or quality.has_no_speech(wanted):
                break
        self._count(part.prompt)
        return decoded

    def _cut(self, decoded: Decoded, history: list[int]) -> int:
        """Finds the window's finished segments, adds them to the history, and returns how many frames they cover."""
        result, frames, first_timestamp = decoded.result, len(decoded.frames), self._speech.no_timestamps + 1
        tokens = result.tokens[:-1] if result.finish_reason is FinishReason.EOS else result.tokens
        if not self.has_timestamps:
            heard = min(frames, self._recording.heard_frames)
            # Only a transcript of one window ends with the end token.
            decoded.cuts = [Cut(0, len(tokens if self.is_split else result.tokens), 0, heard)]
            return frames
        decoded.cuts, covered = split_segments(tokens, first_timestamp, frames, keep_rest=decoded.is_last)
        for cut in decoded.cuts:
            own = tokens[cut.first : cut.end]
            history += own[:-1] if len(own) > 2 and own[-2] >= first_timestamp else own
        # A window that ends where it began would be decoded for ever.
        return covered or frames

    def _count(self, prompt: Prompt) -> None:
        assert prompt.source is not None
        for each in (prompt, prompt.source):
            self._request.usage.prompt_tokens += len(each.tokens)
            self._request.usage.cached_tokens += each.cached_tokens or 0

    def _part(self, window: Window, tokens: list[int], options: Options, draws: Draws) -> Request:
        """The request for one attempt. As in transformers, max_length does not count the control tokens."""
        request, speech = self._request, self._speech
        room = request.host.lane.context_length - len(tokens)
        if room < 1:
            raise FieldError("inputs.encoder_decoder.decoder_prompt_token_ids", "leave no room for the control tokens")
        least, most = options.min_new_tokens, options.max_new_tokens
        if least is None:
            least = max(options.min_length - len(tokens), 0)
        if most is None:
            most = options.max_length or room
        most = min(most, room)
        negative, shown = request.negative, request.output_options
        if negative is not None:
            assert negative.source is not None
            source = Recording(negative.source, speech.window_frames).window(window.frames)
            negative = dataclasses.replace(negative, tokens=tokens, source=source)
        if has_thresholds(self._wanted):
            shown = dataclasses.replace(shown, logprobs=shown.logprobs or 0, rates_tokens=True)
        part = request.derive(
            prompt=window.prompt(tokens),
            options=options,
            output_options=shown,
            lengths=Lengths(least, most, most),
            draws=draws,
            negative=negative,
            sequences=SequenceShare(request.sequences),
        )
        if self.has_timestamps:
            end_of_text = min(options.eos_token_id or (request.prompt.tokens[0] - 1,))
            rules = TimestampRules(len(tokens), end_of_text, speech.no_timestamps, speech.latest_first_timestamp)
            part.processors = [rules, *request.processors]
        return part
