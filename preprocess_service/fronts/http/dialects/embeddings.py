"""OpenAI's /v1/embeddings, and Cohere's /v1/rerank."""

import base64
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from preprocess_service.fronts.http.bodies import Body, Count, Ignored, Json, Many, Refused, described_as, read_ids
from preprocess_service.fronts.http.errors import in_terms_of
from preprocess_service.fronts.http.front import Front, json_answer, off_loop
from preprocess_service.pooling import Vectors
from tandem.errors import FieldError
from tandem.options.table import HIGHEST_PRIORITY
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import embeddings_pb2 as pb
from tandem.values import shown

NAMES = {"inputs": "input", "max_document_tokens": "max_tokens_per_doc"}
NAMES |= {f"options.{name}": name for name in pb.EncodingOptions.DESCRIPTOR.fields_by_name}
# The most that a value takes in an answer.
_VALUE_BYTES = {"float": 24, "base64": 6}


class _EncodedBody(Body):
    model: str = ""
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts, such as query.")
    prompt: str | None = Field(None, description="Goes before each text, or before the query.")
    max_length: Count | None = None
    truncate: bool = Field(True, description="False refuses an input that is too long, instead of cutting it.")
    cache_salt: str | None = None
    user: Ignored = None

    def options(self) -> pb.EncodingOptions:
        if self.prompt is not None and self.prompt_name is not None:
            raise FieldError("prompt", "cannot be combined with prompt_name")
        return pb.EncodingOptions(**self.model_dump(include=set(pb.EncodingOptions.DESCRIPTOR.fields_by_name)))


class EmbeddingBody(_EncodedBody):
    input: Annotated[Any, described_as(str | list[str] | list[int] | list[list[int]])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    normalize: bool = False
    priority: Annotated[int, Field(ge=-HIGHEST_PRIORITY, le=HIGHEST_PRIORITY)] | None = None

    def translate(self, settings: PreprocessSettings) -> pb.EmbedRequest:
        is_list = isinstance(self.input, list) and not (self.input and type(self.input[0]) is int)
        inputs = self.input if is_list else [self.input]
        if len(inputs) > settings.max_batch_size:
            raise FieldError("input", f"got {len(inputs)} inputs; must be 1 to {settings.max_batch_size}")
        request = pb.EmbedRequest(
            model=self.model,
            options=self.options(),
            dimensions=self.dimensions,
            normalize=self.normalize,
            priority=self.priority,
        )
        for index, each in enumerate(inputs):
            field = f"input[{index}]" if is_list else "input"
            if isinstance(each, str):
                request.inputs.add(text=each)
            elif isinstance(each, list):
                request.inputs.add(tokens={"ids": read_ids(each, settings.max_prompt_length, field)})
            else:
                raise FieldError(field, f"got {shown(each)}; must be a string or an array of token ids")
        return request

    def answer(self, vectors: Vectors, response: pb.EmbedResponse, model: str) -> Json:
        if self.encoding_format == "base64":
            values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            values = vectors.tolist()
        usage = response.usage
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)],
            "model": model,
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "total_tokens": usage.prompt_tokens,
                "truncated_tokens": usage.truncated_tokens,
            },
        }


def _text_of(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class RerankBody(_EncodedBody):
    query: str
    documents: Many[Annotated[str, BeforeValidator(_text_of)]] = Field(description='Each may also be {"text": ...}.')
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None
    normalize: bool = Field(True, description="False gives the checkpoint's own scores, which may be logits.")
    rank_fields: Annotated[Any, Refused("a document is one text", but=(["text"],))] = None
    max_chunks_per_doc: Annotated[Any, Refused("a long document is cut, not split", but=(1,))] = None
    # Cohere's runs the other way, and up to 999.
    priority: Ignored = None

    def translate(self) -> pb.RerankRequest:
        return pb.RerankRequest(
            query=self.query,
            documents=self.documents,
            model=self.model,
            options=self.options(),
            top_n=self.top_n,
            normalize=self.normalize,
            max_document_tokens=self.max_tokens_per_doc,
        )

    def answer(self, response: pb.RerankResponse, model: str) -> Json:
        results: list[Json] = [{"index": each.index, "relevance_score": each.score} for each in response.results]
        for result in results if self.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]]}
        tokens = {"input_tokens": response.usage.prompt_tokens, "truncated_tokens": response.usage.truncated_tokens}
        return {"id": response.request_id, "model": model, "results": results, "meta": {"tokens": tokens}}


async def embed(front: Front, request: web.Request) -> web.Response:
    caller = front.identify(request)
    (body, message, info), pipeline = await front.read_json(
        request, caller, EmbeddingBody, lambda body, model: (body, body.translate(front.settings), model.model_info())
    )
    value_bytes = _VALUE_BYTES[body.encoding_format]
    with in_terms_of(NAMES):
        vectors, response = await pipeline.pooling.embed(message, caller, value_bytes=value_bytes)
    # `json_answer` writes numbers one at a time, in Python. Their size has been checked already.
    data = await off_loop(lambda: to_json(body.answer(vectors, response, info.model)), vectors.nbytes, caller)
    return web.Response(body=data, content_type="application/json", charset="utf-8")


async def rerank(front: Front, request: web.Request) -> web.Response:
    caller = front.identify(request)
    (body, message, info), pipeline = await front.read_json(
        request, caller, RerankBody, lambda body, model: (body, body.translate(), model.model_info())
    )
    with in_terms_of(NAMES):
        response = await pipeline.pooling.rerank(message, caller)
    return await json_answer(
        lambda: body.answer(response, info.model), message.ByteSize(), front.max_answer_bytes, caller
    )
