"""A prompt as tokens, and the ways to cut one."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

from preprocess_service.prompts.checks import Room, read_in_range
from tandem.errors import FieldError
from tandem.v1 import inputs_pb2 as pb


@dataclass(frozen=True)
class Cut:
    """A request to truncate."""

    length: int
    side: "pb.Truncation"
    field: str


@dataclass
class Tokens:
    ids: list[int]
    text: str = ""
    # Each is empty, or as long as ids.
    positions: list[int] = field(default_factory=list)
    types: list[int] = field(default_factory=list)
    # How many special tokens open and close the prompt. Truncation keeps them.
    opening: int = 0
    closing: int = 0
    truncated: int = 0
    # How many tokens an attention mask dropped.
    padding: int = 0

    def protect_ends(self, special_ids: frozenset[int]) -> None:
        """For prompts whose special tokens the tokenizer did not add itself."""
        self.opening = max(self.opening, int(self.ids[0] in special_ids))
        self.closing = max(self.closing, int(len(self.ids) > 1 and self.ids[-1] in special_ids))

    def truncate(self, cut: Cut) -> None:
        excess = len(self.ids) - cut.length
        # Padding is the first to go.
        self.padding = min(self.padding, max(-excess, 0))
        if excess <= 0:
            return
        kept = self.opening + self.closing
        if cut.length <= kept:
            raise FieldError(cut.field, f"got {cut.length}; must be more than the prompt's {kept} special tokens")
        start = self.opening if cut.side == pb.TRUNCATION_START else len(self.ids) - self.closing - excess
        for values in (self.ids, self.positions, self.types):
            del values[start : start + excess]
        self.truncated += excess


def read_cut(options: pb.TokenizationOptions, field: str, *, chat: bool) -> Cut | None:
    side = options.truncation
    if side not in pb.Truncation.values():
        raise FieldError(f"{field}.truncation", f"got {side}; must be one of {', '.join(pb.Truncation.keys())}")
    if not options.HasField("truncate_to"):
        if side:
            raise FieldError(f"{field}.truncation", f"got {pb.Truncation.Name(side)}, which needs truncate_to")
        return None
    if options.truncate_to < 1:
        raise FieldError(f"{field}.truncate_to", f"got {options.truncate_to}; must be at least 1")
    if side == pb.TRUNCATION_OLDEST_TURNS and not chat:
        raise FieldError(f"{field}.truncation", "got TRUNCATION_OLDEST_TURNS, which needs a chat; use END or START")
    default = pb.TRUNCATION_OLDEST_TURNS if chat else pb.TRUNCATION_END
    return Cut(options.truncate_to, side or default, f"{field}.truncate_to")


@dataclass(frozen=True)
class TokenReader:
    """Checks a TokensPrompt, and drops its padding."""

    vocab_size: int
    type_vocab_size: int
    context_length: int
    max_length: int

    def read(self, prompt: pb.TokensPrompt, field: str, room: Room | None) -> Tokens:
        """`room` is None if the prompt is going to be truncated."""
        count = len(prompt.ids)
        if count == 0:
            raise FieldError(f"{field}.ids", "is empty; a prompt needs at least 1 token")
        if room and not prompt.attention_mask:
            room.check(count, f"{field}.ids")
        if count > self.max_length:
            raise FieldError(f"{field}.ids", f"got {count} ids; at most {self.max_length} are allowed, even if cut")

        def column(name: str, values: Sequence[int], end: int) -> list[int]:
            if len(values) not in (0, count):
                raise FieldError(f"{field}.{name}", f"got {len(values)} values; must be none, or one an id ({count})")
            return read_in_range(values, end, f"{field}.{name}")

        ids = column("ids", prompt.ids, self.vocab_size)
        mask = column("attention_mask", prompt.attention_mask, 2)
        types = column("token_type_ids", prompt.token_type_ids, self.type_vocab_size)
        given: Sequence[int] = prompt.position_ids
        if mask and len(given) == count:
            # Padding often has the position -1, and is never run.
            given = array("i", (position * kept for position, kept in zip(given, mask, strict=True)))
        positions = column("position_ids", given, self.context_length)
        if mask:
            if not any(mask):
                raise FieldError(f"{field}.attention_mask", "is all 0; a prompt needs at least 1 token")
            ids, positions, types = (list(compress(values, mask)) for values in (ids, positions, types))
        return Tokens(ids, prompt.text, positions, types, padding=count - len(ids))
