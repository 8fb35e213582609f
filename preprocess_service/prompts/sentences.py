"""Tokenizes what is to be embedded or reranked, as sentence-transformers does."""

import copy
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers import normalizers

from preprocess_service.prompts.checks import Room, check_range
from preprocess_service.prompts.windows import WINDOW_CHARACTERS, ids_of_long_text
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, StartupError
from tandem.sentence_files import SentenceModel
from tandem.v1 import embeddings_pb2 as pb

# Texts are tokenized together until they have this many characters, which bounds the tokenizer's memory.
_CHARACTERS_AT_ONCE = 2**18


class Sentence(NamedTuple):
    # Arrays, as a query is repeated beside each document.
    ids: Sequence[int]
    # Empty if all are zero.
    types: Sequence[int]


@dataclass
class Sentences:
    items: list[Sentence] = field(default_factory=list)
    tokens: int = 0
    truncated_tokens: int = 0
    # How many first tokens of each are a prompt that is not pooled.
    unpooled_tokens: int = 0


class _Frame:
    """The special tokens that a tokenizer puts around one text or a pair, learnt from an example.

    The library's own truncation would also build every piece that it cuts off, and for a pair every two of those.
    """

    def __init__(self, tokenizer: Any, texts: int, *, has_types: bool) -> None:
        example = tokenizer.encode(*["a"] * texts)
        # Each is a special token's id or the number of a text, and a type.
        self._parts: list[tuple[int | None, int | None, int]] = []
        for token, text, kind in zip(example.ids, example.sequence_ids, example.type_ids, strict=True):
            part = (token if text is None else None, text, kind if has_types else 0)
            if text is None or self._parts[-1:] != [part]:
                self._parts.append(part)
        self.length = len(self._parts) - texts

    def around(self, *texts: list[int]) -> Sentence:
        ids, types = array("i"), bytearray()
        for token, text, kind in self._parts:
            piece = [token or 0] if text is None else texts[text]
            ids.fromlist(piece)
            types += bytes([kind]) * len(piece)
        return Sentence(ids, array("b", types) if types.strip(b"\0") else [])


class SentenceReader:
    """Safe to call from many threads."""

    def __init__(self, checkpoint: Checkpoint, model: SentenceModel, tokenizer: Any, call_limit: int) -> None:
        """`call_limit` bounds both the characters and the tokens of one call."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"{checkpoint.name} cannot be served: to embed or rerank it needs a tokenizer.json")
        self._model, self._call_limit = model, call_limit
        self._vocab_size, self._context = checkpoint.text_config.vocab_size, checkpoint.context_length
        self._max_length = min(model.max_length or tokenizer.model_max_length, self._context)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._special_ids = frozenset(tokenizer.all_special_ids)
        own = self._tokenizer = copy.deepcopy(tokenizer.backend_tokenizer)
        own.no_truncation()
        own.no_padding()
        own.encode_special_tokens = tokenizer.split_special_tokens
        if model.lowers_case:
            own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own.normalizer])])
        has_types = "token_type_ids" in tokenizer.model_input_names
        self._frame = _Frame(own, 2 if model.reranks else 1, has_types=has_types)

    def for_embedding(self, request: pb.EmbedRequest) -> Sentences:
        options, result = request.options, Sentences()
        prompt, room = self._prompt(options), self._room(options)
        given = {f"inputs[{index}]": each for index, each in enumerate(request.inputs)}
        texts = self._ids({at: each.text for at, each in given.items() if each.HasField("text")}, prompt)
        for at, each in given.items():
            if each.HasField("text"):
                (ids,) = self._fit([texts[at]], room, options, at, result)
                sentence = self._frame.around(ids)
            elif each.HasField("tokens"):
                if prompt:
                    raise FieldError(at, "is token ids, which cannot follow a prompt; send text, or an empty prompt")
                room.check(len(each.tokens.ids), at)
                sentence = Sentence(list(each.tokens.ids), [])
            else:
                raise FieldError(at, "is empty; an input is text or tokens")
            self._add(result, sentence, at)
        if prompt and not self._model.pools_prompt:
            result.unpooled_tokens = self._prompt_length(prompt)
            for at, sentence in zip(given, result.items, strict=True):
                if len(sentence.ids) <= result.unpooled_tokens:
                    raise FieldError(at, "has no token after its prompt, which this model does not pool")
        return result

    def for_reranking(self, request: pb.RerankRequest) -> Sentences:
        options, result = request.options, Sentences()
        room, most = self._room(options), None
        if request.HasField("max_document_tokens") and (most := request.max_document_tokens) < 1:
            raise FieldError("max_document_tokens", f"got {most}; must be at least 1")
        query = self._ids({"query": request.query}, self._prompt(options))["query"]
        documents = self._ids({f"documents[{index}]": text for index, text in enumerate(request.documents)})
        for at, whole in documents.items():
            document = whole[:most]
            result.truncated_tokens += len(whole) - len(document)
            self._add(result, self._frame.around(*self._fit([query, document], room, options, at, result)), at)
        return result

    def _prompt(self, options: pb.EncodingOptions) -> str:
        if not options.HasField("prompt_name"):
            return options.prompt if options.HasField("prompt") else self._model.default_prompt
        if options.prompt_name not in self._model.prompts:
            known = ", ".join(map(repr, self._model.prompts)) or "none"
            raise FieldError("options.prompt_name", f"got {options.prompt_name[:80]!r}; this model has {known}")
        return self._model.prompts[options.prompt_name]

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens that open it."""
        ids = self._frame.around(self._ids({"options.prompt": prompt})["options.prompt"]).ids
        return len(ids) - bool(self._special_ids.intersection(ids[-1:]))

    def _room(self, options: pb.EncodingOptions) -> Room:
        if not options.HasField("max_length"):
            return Room(self._max_length, "which is this model's limit")
        if not self._frame.length < options.max_length <= self._context:
            problem = f"got {options.max_length}; must be {self._frame.length + 1} to {self._context}"
            raise FieldError("options.max_length", problem)
        return Room(options.max_length, "which is max_length")

    def _ids(self, texts: dict[str, str], prompt: str = "") -> dict[str, list[int]]:
        """By their fields."""
        batches: list[list[str]] = [[]]
        total = 0
        for at, text in texts.items():
            total += len(prompt) + len(text)
            if total > self._call_limit:
                problem = f"brings the texts to {total} characters; at most {self._call_limit} are allowed"
                raise FieldError(at, f"{problem}, even if they are cut")
            if total > len(batches) * _CHARACTERS_AT_ONCE:
                batches.append([])
            batches[-1].append(prompt + text)
        found = []
        for batch in batches:
            short = [text for text in batch if len(text) <= WINDOW_CHARACTERS]
            encoded = iter(self._tokenizer.encode_batch_fast(short, add_special_tokens=False))
            for text in batch:
                is_short = len(text) <= WINDOW_CHARACTERS
                found.append(next(encoded).ids if is_short else ids_of_long_text(self._tokenizer, text))
        return dict(zip(texts, found, strict=True))

    def _fit(
        self, texts: list[list[int]], room: Room, options: pb.EncodingOptions, at: str, result: Sentences
    ) -> list[list[int]]:
        lengths, most = [len(text) for text in texts], room.tokens - self._frame.length
        if sum(lengths) <= most:
            return texts
        if options.HasField("truncate") and not options.truncate:
            raise room.overflow(at, f"{sum(lengths) + self._frame.length} tokens")
        result.truncated_tokens += sum(lengths) - most
        kept = zip(texts, _longest_first(lengths, most), strict=True)
        return [text[len(text) - count :] if self._keeps_end else text[:count] for text, count in kept]

    def _add(self, result: Sentences, sentence: Sentence, at: str) -> None:
        if not sentence.ids:
            raise FieldError(at, "makes no token; an input needs at least 1")
        # A tokenizer can have added tokens that the model has no embedding for.
        check_range(sentence.ids, self._vocab_size, at)
        # A query counts once for each document.
        result.tokens += len(sentence.ids)
        if result.tokens > self._call_limit:
            raise FieldError(at, f"brings the call to {result.tokens} tokens; at most {self._call_limit} are allowed")
        result.items.append(sentence)


def _longest_first(lengths: list[int], most: int) -> list[int]:
    """Of a pair, the shorter text keeps up to half of the room, and the other gets the rest."""
    if len(lengths) == 1:
        return [most]
    shorter = min(*lengths, most // 2)
    return [shorter, most - shorter] if lengths[0] <= lengths[1] else [most - shorter, shorter]
