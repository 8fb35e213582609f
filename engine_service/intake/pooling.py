"""Validates a request for embeddings or a reranker's logits."""

from typing import Any

import grpc

from engine_service.cache.prompt import Adapter, Prompt
from engine_service.intake.inputs import PromptReader
from engine_service.loop.pooling import PoolingTask
from engine_service.models.pooling import Pooler
from engine_service.options.options import Options
from engine_service.options.ranges import check_ids, check_range
from engine_service.resources import Resources
from tandem.errors import FieldError
from tandem.options.table import PRIORITIES
from tandem.v1.engine_pb2 import EngineRequest

_FOR_GENERATION = ("inputs", "negative_inputs", "output", "layout")


def accept_pooling(
    message: EngineRequest, resources: Resources, reader: PromptReader, submission: Any, adapter: Adapter | None
) -> PoolingTask:
    pooler, name = resources.main.model.pooler, resources.main.checkpoint.name
    if pooler is None:
        raise FieldError("pooling", f"is set, but {name} only generates", grpc.StatusCode.FAILED_PRECONDITION)
    if not message.HasField("pooling"):
        problem = f"is not set; {name} only {'reranks' if pooler.reranks else 'embeds'}"
        raise FieldError("pooling", problem, grpc.StatusCode.FAILED_PRECONDITION)
    unused = [name for name in _FOR_GENERATION if message.HasField(name)]
    unused += [f"config.{given.name}" for given, _ in message.config.ListFields() if given.name != "priority"]
    if unused:
        raise FieldError(unused[0], "is set beside pooling, which generates nothing")
    check_range("config.priority", message.config.priority, PRIORITIES)
    if not message.pooling.inputs:
        raise FieldError("pooling.inputs", "is empty; it needs at least 1 input")
    # Each of an encoder's rows depends on the whole input, so there is no prefix to keep.
    options, prompts = Options(use_cache=not pooler.is_encoder), []
    for index, inputs in enumerate(message.pooling.inputs):
        field = f"pooling.inputs[{index}]"
        prompt = reader.read(inputs, field, options, adapter)
        prompts.append(_for_pooler(prompt, pooler, message.pooling.unpooled_tokens, field))
    return PoolingTask(resources.host, prompts, submission)


def _for_pooler(prompt: Prompt, pooler: Pooler, unpooled: int, field: str) -> Prompt:
    if not 0 <= unpooled < len(prompt.tokens):
        raise FieldError("pooling.unpooled_tokens", f"got {unpooled}, and {field} has {len(prompt.tokens)} tokens")
    prompt.unpooled_tokens = unpooled
    if prompt.token_types:
        check_ids(f"{field}.decoder_only.token_type_ids", prompt.token_types, pooler.token_types)
    if prompt.has_ids:
        prompt.positions = prompt.positions or pooler.positions_of(prompt.tokens)
    return prompt
