"""The languages of a multilingual translation model, each of which is one special token.

The tokenizer always writes its default language, and a request's own takes that token's place here. So no request
changes a tokenizer, and the prefix cache tells languages apart as it does any other tokens.
"""

import dataclasses
import re
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from engine_service.options.options import Options
from tandem.errors import FieldError

_MULTILINGUAL_TOKENIZERS = ("MBartTokenizer", "MBart50Tokenizer", "M2M100Tokenizer", "NllbTokenizer")
# As in de_DE and deu_Latn. NLLB lists its languages nowhere else, nor does a tokenizer that has been taught a new one.
_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
_SOURCE, _TARGET = "config.source_language", "config.target_language"


@dataclass(frozen=True)
class Languages:
    # By code. Most models have none.
    ids: Mapping[str, int]
    # Of the language's token in the encoder's prompt: 0 or -1.
    source_index: int = 0
    # mBART-25's decoder starts from the target's token. The others are made to write it first.
    starts_decoder: bool = False

    def resolve(self, options: Options, requested: dict[str, Any]) -> Options:
        """Checks both languages, and turns the target into the option of generate() that stands for it."""
        if options.source_language is not None:
            self._id(options.source_language, _SOURCE)
        if options.target_language is None:
            return options
        target = self._id(options.target_language, _TARGET)
        if self.starts_decoder:
            forces_language = not set(requested.get("forced_bos_token_id", ())).isdisjoint(self.ids.values())
            conflicts = {
                "decoder_start_token_id": requested.get("decoder_start_token_id", target) != target,
                "forced_bos_token_id": forces_language,
            }
            resolved = dataclasses.replace(options, decoder_start_token_id=target)
        else:
            conflicts = {"forced_bos_token_id": requested.get("forced_bos_token_id", (target,)) != (target,)}
            resolved = dataclasses.replace(options, forced_bos_token_id=(target,))
        for name in (name for name, conflict in conflicts.items() if conflict):
            problem = f"got {options.target_language!r}, which is token {target}, but {name} says otherwise"
            raise FieldError(_TARGET, f"{problem}; set only one")
        return resolved

    def mark_source(self, tokens: MutableSequence[int], options: Options) -> None:
        """Changes the encoder's prompt in place."""
        if options.source_language is None:
            return
        if not tokens or tokens[self.source_index] not in self.ids.values():
            place = "begins" if self.source_index == 0 else "ends"
            needed = f"text with its special tokens, or a list of ids that {place} with a language's token"
            raise FieldError(_SOURCE, f"got {options.source_language!r}; it needs a prompt of {needed}")
        tokens[self.source_index] = self.ids[options.source_language]

    def mark_prefix(self, tokens: MutableSequence[int], options: Options, *, has_positions: bool) -> None:
        """Changes the decoder's prefix in place. Nothing is forced after a prefix, so it must hold the language."""
        if options.target_language is None:
            return
        target, got = self.ids[options.target_language], f"got {options.target_language!r}"
        first = int(bool(tokens) and tokens[0] == options.decoder_start_token_id)
        if len(tokens) == first or tokens[first] == target:
            return
        for code in (code for code, token in self.ids.items() if token == tokens[first]):
            raise FieldError(_TARGET, f"{got}, but the decoder's prefix begins with the token of {code!r}")
        if not self.starts_decoder:
            if has_positions:
                raise FieldError(_TARGET, f"{got}; a decoder's prefix with position_ids must begin with token {target}")
            tokens.insert(first, target)

    def _id(self, code: str, field: str) -> int:
        if code in self.ids:
            return self.ids[code]
        got = f"got {code[:40]!r}"
        if not self.ids:
            raise FieldError(field, f"{got}, but this model has no language codes, as mBART, M2M100 and NLLB do")
        longer = [known for known in self.ids if known.lower().startswith(code.lower())]
        examples = (longer or get_close_matches(code[:40], self.ids) or list(self.ids))[:3]
        raise FieldError(
            field, f"{got}; must be one of the model's {len(self.ids)} codes, such as {', '.join(examples)}"
        )


def read_languages(tokenizer: Any, vocab_size: int) -> Languages:
    kind = type(tokenizer).__name__
    if kind not in _MULTILINGUAL_TOKENIZERS:
        return Languages({})
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    ids = getattr(tokenizer, "lang_code_to_id", {}) | {code: added[code] for code in filter(_CODE.fullmatch, added)}
    return Languages(
        {code: token for code, token in ids.items() if token < vocab_size and token != tokenizer.unk_token_id},
        source_index=0 if tokenizer.prefix_tokens else -1,
        starts_decoder=kind == "MBartTokenizer",
    )
