"""Whisper's control tokens, which tell its decoder the language, the task and whether to write timestamps."""

import logging
from collections.abc import Collection
from typing import Any

from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, StartupError
from tandem.options.keywords import TRANSCRIPTION, set_keyword
from tandem.options.table import Transcription

logger = logging.getLogger(__name__)

_DETECT = "auto"
# The models of English alone have the tokens of every language too, but a vocabulary that is smaller than this.
_MULTILINGUAL_VOCAB_SIZE = 51865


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

    def _with_defaults(self, asked: Transcription) -> Transcription:
        wanted = _over(asked, self._stated)
        # As in transformers, a language or a task, whoever gives it, sets all of forced_decoder_ids aside.
        if wanted.language is None and wanted.translate is None:
            return _over(wanted, self._forced)
        return _over(wanted, Transcription(translate=False))

    def _stated_defaults(self, settings: dict[str, Any]) -> Transcription:
        stated = Transcription(return_timestamps=False)
        for keyword in settings.keys() & TRANSCRIPTION.keys():
            values = {"transcription": stated}
            try:
                set_keyword(values, keyword, settings[keyword])
                self.language_code(values["transcription"])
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
        "lang_to_id": {token: ids[token] for token in languages if token in ids},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in TASK_IDS if f"<|{task}|>" in ids},
    }


def _over(upper: Transcription, lower: Transcription) -> Transcription:
    """`upper`, with what it leaves open taken from `lower`."""
    return lower._replace(**{name: value for name, value in upper._asdict().items() if value is not None})
