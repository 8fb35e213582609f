"""The arguments and the results of `embed` and `rerank`. Both clients share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from tandem.v1 import embeddings_pb2 as pb
from tandem.values import is_int, to_bool, to_ids, to_int, to_list, to_str
from tandem_client.prompts import Ids
from tandem_client.results import Usage, read_usage

EmbedInputs = str | Ids | Sequence[str | Ids]


class _SharedOptions(TypedDict, total=False):
    # What goes before each text, or before the query: one of the checkpoint's prompts, or any text.
    prompt_name: str | None
    prompt: str | None
    max_length: int | None
    # False refuses an input that is too long, instead of cutting it.
    truncate: bool | None
    normalize: bool | None
    cache_salt: str | None
    request_id: str | None
    priority: int | None
    timeout: float | None


class EmbedOptions(_SharedOptions, total=False):
    dimensions: int | None


class RerankOptions(_SharedOptions, total=False):
    top_n: int | None
    max_document_tokens: int | None


@dataclass(slots=True, eq=False)
class Embeddings:
    # [inputs, dimensions], or [dimensions] if the call was given one input and not a list.
    vectors: NDArray[np.float32]
    usage: Usage = field(default_factory=Usage)
    request_id: str = ""


@dataclass(slots=True)
class RankedDocument:
    index: int
    score: float
    text: str


@dataclass(slots=True)
class Ranking:
    # Best first.
    results: list[RankedDocument]
    usage: Usage = field(default_factory=Usage)
    request_id: str = ""


_TEXTS = ("prompt_name", "prompt", "cache_salt", "request_id")
_READERS = dict.fromkeys(_TEXTS, to_str) | dict.fromkeys(("truncate", "normalize"), to_bool)


def build_embed(inputs: Any, options: Mapping[str, Any], model: str | None) -> tuple[pb.EmbedRequest, bool]:
    """Also says whether `inputs` is a single one."""
    given = [inputs] if isinstance(inputs, str) else to_list(inputs, "inputs", "a text, token ids or a list of those")
    is_single = isinstance(inputs, str) or (bool(given) and is_int(given[0]))
    request = pb.EmbedRequest(model=model, **_fields(options, EmbedOptions))
    for index, each in enumerate([inputs] if is_single else given):
        if isinstance(each, str):
            request.inputs.add(text=to_str(each, f"inputs[{index}]"))
        else:
            request.inputs.add(tokens={"ids": to_ids(each, f"inputs[{index}], if it is not a text,")})
    return request, is_single


def read_embeddings(response: pb.EmbedResponse, *, is_single: bool) -> Embeddings:
    vectors = np.array([each.values[:] for each in response.embeddings], np.float32)
    return Embeddings(vectors[0] if is_single else vectors, read_usage(response.usage), response.request_id)


def build_rerank(query: Any, documents: Any, options: Mapping[str, Any], model: str | None) -> pb.RerankRequest:
    given = to_list(documents, "documents", "a list of texts")
    texts = [to_str(each, f"documents[{index}]") for index, each in enumerate(given)]
    fields = _fields(options, RerankOptions)
    return pb.RerankRequest(query=to_str(query, "query"), documents=texts, model=model, **fields)


def read_ranking(response: pb.RerankResponse, request: pb.RerankRequest) -> Ranking:
    results = [RankedDocument(each.index, each.score, request.documents[each.index]) for each in response.results]
    return Ranking(results, read_usage(response.usage), response.request_id)


def _fields(options: Mapping[str, Any], allowed: type) -> dict[str, Any]:
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"{min(unknown)} is not an option; there are {', '.join(allowed.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None and name != "timeout"}
    if "prompt" in given and "prompt_name" in given:
        raise ValueError("Give one of prompt and prompt_name")
    values: dict[str, Any] = {name: _READERS.get(name, to_int)(value, name) for name, value in given.items()}
    nested = {name: values.pop(name) for name in given if name in pb.EncodingOptions.DESCRIPTOR.fields_by_name}
    return values | {"options": nested}
