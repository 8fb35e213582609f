"""Tokenizes text, from any number of threads."""

from typing import Any

from preprocess_service.prompts.checks import Room
from preprocess_service.prompts.tokens import Tokens
from preprocess_service.prompts.windows import WINDOW_CHARACTERS, ids_of_long_text
from tandem.errors import FieldError

# Few texts average this many characters a token, so a probe this long usually settles the matter.
_PROBE_CHARACTERS_PER_TOKEN = 16


class TextTokenizer:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # The first call clears any truncation or padding saved with the tokenizer. No later one changes
        # its settings, which is what would make threads fail with "Already borrowed".
        self.ids("a")

    @property
    def bos_id(self) -> int | None:
        bos: int | None = self._tokenizer.bos_token_id
        return bos

    def ids(self, text: str) -> list[int]:
        if len(text) > WINDOW_CHARACTERS and self._backend is not None:
            return ids_of_long_text(self._backend, text)
        return list(self._encode(text, add_special_tokens=False)["input_ids"])

    def tokenize(
        self, text: str, field: str, room: Room | None, *, add_special_tokens: bool, for_decoder: bool = False
    ) -> Tokens:
        """`room` is None if the prompt is going to be truncated. Otherwise it only spares hopeless work."""
        if room:
            self._refuse_far_too_long(text, field, room)
        if len(text) > self._max_length:
            raise FieldError(field, f"got {len(text)} characters; at most {self._max_length} are allowed, even if cut")
        is_long = len(text) > WINDOW_CHARACTERS and self._backend is not None
        # Any text shows what is put around a long one.
        encoded = self._encode("a" if is_long else text, add_special_tokens=add_special_tokens, for_decoder=for_decoder)
        tokens = Tokens(list(encoded["input_ids"]), text)
        added = encoded["special_tokens_mask"]
        if 0 in added:
            tokens.opening, tokens.closing = added.index(0), added[::-1].index(0)
        if is_long:
            tokens.ids[tokens.opening : len(added) - tokens.closing] = self.ids(text)
        return tokens

    def _refuse_far_too_long(self, text: str, field: str, room: Room) -> None:
        length = _PROBE_CHARACTERS_PER_TOKEN * room.tokens + 1024
        while 2 * length < min(len(text), self._max_length):
            count = len(self.ids(text[:length]))
            # The margin covers whatever the cut did to the last word.
            if count > 2 * room.tokens:
                raise room.overflow(field, f"{len(text)} characters, of which the first {length} make {count} tokens")
            length *= 4

    def _encode(self, text: str, *, add_special_tokens: bool, for_decoder: bool = False) -> Any:
        tokenizer = self._tokenizer
        # Marian has a second SentencePiece model for the decoder. Selecting it changes the tokenizer's
        # state, so it is called directly.
        if for_decoder and hasattr(tokenizer, "spm_target"):
            vocabulary = tokenizer.target_encoder if tokenizer.separate_vocabs else tokenizer.encoder
            pieces = tokenizer.spm_target.encode(text, out_type=str)
            ids = [vocabulary.get(piece, tokenizer.unk_token_id) for piece in pieces]
            end = [tokenizer.eos_token_id] * add_special_tokens
            return {"input_ids": ids + end, "special_tokens_mask": [0] * len(ids) + [1] * len(end)}
        return tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
