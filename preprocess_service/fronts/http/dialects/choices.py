"""What OpenAI's completions and chat completions share: `n`, `response_format`, usage, and a list of choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from preprocess_service.fronts.http.bodies import Body, Count, Ignored, Json, JsonObject, OneOf, Replayed
from preprocess_service.fronts.http.errors import Failure
from preprocess_service.fronts.http.front import Model
from preprocess_service.fronts.http.options import GenerationBody
from preprocess_service.fronts.http.running import Answer, Piece, PromptFacts
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.v1 import outputs_pb2 as pb

CUT_SHORT = (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_TIME, pb.FINISH_REASON_CAPACITY)
_FINISH_REASONS: dict[int, str | None] = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    **dict.fromkeys(CUT_SHORT, "length"),
}


class OpenAIBody(GenerationBody):
    store: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Ignored = None


class PlainFormat(Body):
    type: Literal["text", "json_object"] = "text"


class NamedSchema(Replayed):
    value: JsonObject = Field(alias="schema")


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class ChoicesBody(OpenAIBody):
    response_format: Annotated[PlainFormat | SchemaFormat, OneOf()] = PlainFormat()
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = None

    def read_answer_form(self, translation: Translation, *, has_encoder: bool) -> None:
        form = self.response_format
        if isinstance(form, SchemaFormat):
            translation.constrain(form.json_schema.value, "response_format")
        elif form.type == "json_object":
            translation.constrain({"type": "object"}, "response_format")
        if self.prompt_logprobs is not None:
            if has_encoder:
                raise FieldError("prompt_logprobs", "is set, but this model's prompt goes to an encoder, unscored")
            translation.request.output.prompt_logprobs = self.prompt_logprobs


class ChoicesAnswer(Answer):
    names_events = False

    def __init__(self, prefix: str, kind: str, body: ChoicesBody, translation: Translation, model: Model) -> None:
        super().__init__(f"{prefix}-{uuid.uuid4().hex}", translation, model, stream=body.stream)
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": self.model_name}
        self._options = body.stream_options
        config = translation.request.config
        if not config.HasField("num_return_sequences"):
            config.num_return_sequences = 1
        self.choices_per_prompt = config.num_return_sequences
        self._begun: set[tuple[int, int]] = set()
        self._usage = pb.Usage()
        # What has been added to that for each prompt.
        self._counted: dict[int, pb.Usage] = {}

    @abstractmethod
    def choice(self, prompt: PromptFacts, output: pb.Output, *, is_first: bool) -> Json:
        """All but its index and finish reason."""

    def events(self, piece: Piece) -> Iterator[Json]:
        for choice in self._choices(piece):
            yield self._body([choice], with_usage=self._options.continuous_usage_stats)

    def closing_events(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._body([], with_usage=True)

    def failure_events(self, failure: Failure) -> list[Json]:
        return [failure.for_openai()]

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [choice for piece in pieces for choice in self._choices(piece)]
        return self._body(sorted(choices, key=lambda choice: choice["index"]), with_usage=True)

    def _choices(self, piece: Piece) -> Iterator[Json]:
        self._count(piece)
        position = piece.prompt.position
        for output in piece.response.outputs:
            choice = self.choice(piece.prompt, output, is_first=(position, output.index) not in self._begun)
            choice["finish_reason"] = _FINISH_REASONS.get(output.finish_reason, "stop")
            self._begun.add((position, output.index))
            yield {"index": position * self.choices_per_prompt + output.index} | choice

    def _count(self, piece: Piece) -> None:
        """Counts tokens as they come, until the engine's own figures replace the count."""
        before, now = self._counted.get(piece.prompt.position, pb.Usage()), pb.Usage()
        if piece.response.HasField("usage"):
            now.CopyFrom(piece.response.usage)
        else:
            now.prompt_tokens = piece.prompt.length
            now.generated_tokens = before.generated_tokens + sum(len(each.token_ids) for each in piece.response.outputs)
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "reasoning_tokens"):
            setattr(self._usage, name, getattr(self._usage, name) + getattr(now, name) - getattr(before, name))
        self._counted[piece.prompt.position] = now

    def _body(self, choices: list[Json], *, with_usage: bool) -> Json:
        return self._head | {"choices": choices, "usage": self._counts() if with_usage else None}

    def _counts(self) -> Json:
        usage, generated = self._usage, self._usage.generated_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": usage.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
