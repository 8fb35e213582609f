"""The tokens that a GGUF file lists, and which of them have a role."""

import re
from typing import NamedTuple

from gguf import TokenType

from tandem.gguf.header import Header

KEYS = "tokenizer.ggml."
# Fills the vocabulary up to the rows of the embedding. The original tokenizer has no such token.
FILLER = re.compile(r"\[PAD\d+\]")
# Most files state one end token, and leave their readers to know the others by name, as llama.cpp does.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
    *("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>"),
}
# In gpt-oss, <|end|> closes a message, and the answer goes on until one of these.
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}
# Some converters write "none" as -1, signed or not.
_NO_TOKEN = (None, -1, 2**32 - 1)


class Token(NamedTuple):
    id: int
    text: str
    type: int
    score: float


def read_tokens(header: Header) -> list[Token]:
    texts = header.get_list(f"{KEYS}tokens", str)
    types = header.get_list(f"{KEYS}token_type", int, [TokenType.NORMAL.value] * len(texts))
    scores = header.get_list(f"{KEYS}scores", float, [0.0] * len(texts))
    if not len(texts) == len(types) == len(scores):
        raise header.refusal(f"it has {len(texts)} tokens, but {len(types)} token types and {len(scores)} scores")
    # Some files mistype these. They would then be cut to pieces in a chat's prompt, and shown in its answer.
    for index in end_token_ids(header):
        types[index] = TokenType.CONTROL
    return list(map(Token, range(len(texts)), texts, types, scores))


def without_fillers(tokens: list[Token]) -> list[Token]:
    """Only from the end, since added tokens can keep their ids only in a vocabulary with no gaps."""
    count = len(tokens)
    while count and FILLER.fullmatch(tokens[count - 1].text):
        count -= 1
    return tokens[:count]


def token_id(header: Header, role: str) -> int | None:
    key = f"{KEYS}{role}_token_id"
    index: int | None = header.get(key, int, None)
    if index in _NO_TOKEN:
        return None
    count = len(header.get_list(f"{KEYS}tokens", str, []))
    if count and index not in range(count):
        raise header.refusal(f"its {key} is {index}, but it has only {count} tokens")
    return index


def end_token_ids(header: Header) -> list[int]:
    stated = [index for role in ("eos", "eot", "eom") if (index := token_id(header, role)) is not None]
    texts = header.get_list(f"{KEYS}tokens", str, [])
    ends = _END_TOKENS
    if all(text in texts for text in _HARMONY_END_TOKENS):
        ends = (_END_TOKENS - {"<|end|>"}) | _HARMONY_END_TOKENS
    named = [index for index, text in enumerate(texts) if text in ends]
    return list(dict.fromkeys(stated + named))
