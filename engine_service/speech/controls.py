"""Whisper's control tokens, which tell its decoder the language, the task and whether to write timestamps."""

import logging
from collections.abc import Collection
from typing import Any

from engine_service.options.ranges import check_range
from engine_service.speech.quality import has_thresholds
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, StartupError
from tandem.options.keywords import TRANSCRIPTION, set_keyword
from tandem.options.table import ANY, Range, Transcription

logger = logging.getLogger(__name__)

_DETECT = "auto"
# The models of English alone have the tokens of every language too, but a vocabulary that is smaller than this.
_MULTILINGUAL_VOCAB_SIZE = 51865
_FIELD = "config.transcription"
_MOST_TEMPERATURES = 16
_MOST_PROMPT_CHARACTERS = 16_000
_RANGES = {"compression_ratio_threshold": Range(0), "logprob_threshold": ANY, "no_speech_threshold": Range(0, 1)}


class Speech:
    """A speech model's control tokens, and which of them it uses by default."""

    def __init__(self, checkpoint: Checkpoint, settings: dict[str, Any], tokenizer: Any, window_frames: int) -> None:
        self.window_frames = window_frames
        self.latest_first_timestamp: int | None = settings.get("max_initial_timestamp_index")
        is_multilingual = settings.get("is_multilingual", checkpoint.text_config.vocab_size >= _MULTILINGUAL_VOCAB_SIZE)
        # An old generation_config.json lacks the ids, which the tokenizer has.
        ids = _ids_from_tokenizer(tokenizer, is_multilingual=is_multilingual) | settings
        if ids["no_timestamps_token_id"] is None:
            raise StartupError(f"{checkpoint.name} has no no_timestamps_token_id, and no token <|notimestamps|>")
        self.no_timestamps: int = ids["no_timestamps_token_id"]
        self.no_speech = self.no_timestamps - 1
        self._start_of_previous: int | None = ids["prev_sot_token_id"]
        self._tokenizer = tokenizer
        # Pairs of a decoder's layer and one of its heads.
        self.alignment_heads: list[tuple[int, int]] = _alignment_heads(checkpoint, settings)
        self.median_filter_width: int = checkpoint.config.median_filter_width
        self._tasks: dict[str, int] = ids["task_to_id"]
        known = ids["lang_to_id"] if settings.get("is_multilingual", True) else {}
        # By code, such as "en". Empty for a model of English alone.
        self.languages: dict[str, int] = {token.strip("<|>"): index for token, index in known.items()}
        self._controls = {*self.languages.values(), *self._tasks.values(), self.no_timestamps}

        try:
            self._stated = self._stated_defaults(settings)
            self._forced = self._forced_defaults(checkpoint, settings)
            self.defaults = self._with_defaults(Transcription())
            self.language_code(self.defaults)
        except (FieldError, TypeError, ValueError) as error:
            raise StartupError(f"The model's generation_config.json is not valid: {error}") from error

    def resolve(self, asked: Transcription | None, prefix: Collection[int], *, use_defaults: bool) -> Transcription:
        """What is in force for a request. A language of None is then detected, and a task of None has no token."""
        asked = asked or Transcription()
        wanted = _over(asked, Transcription(translate=False, return_timestamps=False))
        if use_defaults:
            wanted = self._with_defaults(asked)
        if asked.split_at_silences and asked.condition_on_prev_tokens is None:
            wanted = wanted._replace(condition_on_prev_tokens=None)
        self._check(wanted)
        if not self.has_controls(prefix):
            return wanted
        if asked.language is not None or asked.translate:
            raise FieldError("config.transcription", "cannot be combined with a decoder prefix that has control tokens")
        return wanted._replace(language=None, translate=False)

    def has_controls(self, prefix: Collection[int]) -> bool:
        """Such a prefix is taken whole, as transformers takes decoder_input_ids."""
        return not self._controls.isdisjoint(prefix)

    def language_among(self, tokens: Collection[int]) -> str | None:
        return next((code for code, token in self.languages.items() if token in tokens), None)

    def language_code(self, wanted: Transcription) -> str | None:
        """None if it is to be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if wanted.translate and not self.languages:
            raise FieldError("config.transcription.translate", "is set, but this model knows only English")
        if wanted.language is None or wanted.language == _DETECT:
            return None if self.languages else "en"
        name = wanted.language.lower().strip("<|>")
        code: str = TO_LANGUAGE_CODE.get(name, name)
        known = self.languages or ["en"]
        if code not in known:
            raise FieldError("config.transcription.language", f"got {name[:40]!r}; must be one of {' '.join(known)}")
        return code

    def control_tokens(self, language: str, *, translate: bool | None, timestamps: bool) -> list[int]:
        tokens = [self.languages[language]] if self.languages else []
        if self.languages and translate is not None:
            tokens.append(self._tasks["translate" if translate else "transcribe"])
        return tokens if timestamps else [*tokens, self.no_timestamps]

    def prompt_ids(self, text: str) -> list[int]:
        """As the tokenizer's get_prompt_ids, without the token that opens them."""
        field = f"{_FIELD}.initial_prompt"
        if len(text) > _MOST_PROMPT_CHARACTERS:
            raise FieldError(field, f"got {len(text)} characters; at most {_MOST_PROMPT_CHARACTERS} are allowed")
        if not text.strip():
            return []
        ids: list[int] = self._tokenizer(f" {text.strip()}", add_special_tokens=False, verbose=False).input_ids
        if marks := [token for token in ids if token >= self._tokenizer.eos_token_id]:
            raise FieldError(field, f"holds {self._tokenizer.convert_ids_to_tokens(marks[0])}, which is not text")
        return ids

    def preamble(self, earlier: list[int]) -> list[int]:
        """What tells the decoder of the text before a window."""
        return [self._start_of_previous, *earlier] if earlier and self._start_of_previous is not None else earlier

    def _check(self, wanted: Transcription) -> None:
        for name, allowed in _RANGES.items():
            if (value := getattr(wanted, name)) is not None:
                check_range(f"{_FIELD}.{name}", value, allowed)
        temperatures = wanted.temperatures or ()
        if len(temperatures) > _MOST_TEMPERATURES:
            raise FieldError(f"{_FIELD}.temperatures", f"got {len(temperatures)}; the limit is {_MOST_TEMPERATURES}")
        for temperature in temperatures:
            check_range(f"{_FIELD}.temperatures", temperature, Range(0))
        if len(temperatures) > 1 and not has_thresholds(wanted):
            problem = "has several, which needs logprob_threshold or compression_ratio_threshold"
            raise FieldError(f"{_FIELD}.temperatures", problem)
        if wanted.no_speech_threshold is not None and wanted.logprob_threshold is None:
            raise FieldError(f"{_FIELD}.no_speech_threshold", "needs logprob_threshold")
        if wanted.split_at_silences and wanted.condition_on_prev_tokens:
            raise FieldError(f"{_FIELD}.split_at_silences", "cannot be combined with condition_on_prev_tokens")
        if wanted.return_token_timestamps and not self.alignment_heads:
            problem = "is set, but the model's generation_config.json names no alignment_heads"
            raise FieldError(f"{_FIELD}.return_token_timestamps", problem)

    def _with_defaults(self, asked: Transcription) -> Transcription:
        wanted = _over(asked, self._stated)
        # As in transformers, a language or a task, whoever gives it, sets all of forced_decoder_ids aside.
        if wanted.language is None and wanted.translate is None:
            return _over(wanted, self._forced)
        return _over(wanted, Transcription(translate=False))

    def _stated_defaults(self, settings: dict[str, Any]) -> Transcription:
        stated = Transcription(return_timestamps=False)
        # In the table's order, in which each comes after those that it needs.
        for keyword in filter(settings.__contains__, TRANSCRIPTION):
            values = {"transcription": stated}
            try:
                set_keyword(values, keyword, settings[keyword])
                self.language_code(values["transcription"])
                self._check(values["transcription"])
            except (FieldError, TypeError, ValueError) as error:
                logger.warning("The model's generation_config.json sets %s, which is not served: %s", keyword, error)
            else:
                stated = values["transcription"]
        return stated

    def _forced_defaults(self, checkpoint: Checkpoint, settings: dict[str, Any]) -> Transcription:
        """From forced_decoder_ids, the older way to give a language and a task: pairs of a position and a token."""
        pairs = settings.get("forced_decoder_ids", getattr(checkpoint.config, "forced_decoder_ids", None))
        forced = dict(pairs or ())
        # transformers reads them only if they begin right after the start token.
        tokens = set(forced.values()) - {None} if 1 in forced else set()
        if others := tokens - self._controls:
            logger.warning("The model's forced_decoder_ids has %s; only control tokens are served", sorted(others))
        task = next((name for name, token in self._tasks.items() if token in tokens), None)
        if task is None and "lang_to_id" in settings:
            # transformers then prompts with no task at all.
            return Transcription(self.language_among(tokens))
        return Transcription(self.language_among(tokens), translate=task == "translate")


def _ids_from_tokenizer(tokenizer: Any, *, is_multilingual: bool) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TASK_IDS

    ids = tokenizer.get_vocab()
    languages = [f"<|{code}|>" for code in LANGUAGES] if is_multilingual else []
    return {
        "no_timestamps_token_id": ids.get("<|notimestamps|>"),
        "prev_sot_token_id": ids.get("<|startofprev|>"),
        "lang_to_id": {token: ids[token] for token in languages if token in ids},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in TASK_IDS if f"<|{task}|>" in ids},
    }


def _alignment_heads(checkpoint: Checkpoint, settings: dict[str, Any]) -> list[tuple[int, int]]:
    """A distilled model may list its teacher's."""
    config, listed = checkpoint.config, settings.get("alignment_heads", [])
    known = [[layer, head] for layer in range(config.decoder_layers) for head in range(config.decoder_attention_heads)]
    if not isinstance(listed, list) or not all(pair in known for pair in listed):
        logger.warning("The model's alignment_heads are not among its heads, so word timestamps are not served")
        return []
    return [(int(layer), int(head)) for layer, head in listed]


def _over(upper: Transcription, lower: Transcription) -> Transcription:
    """`upper`, with what it leaves open taken from `lower`."""
    return lower._replace(**{name: value for name, value in upper._asdict().items() if value is not None})
