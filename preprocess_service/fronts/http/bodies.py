"""Reads a JSON body into its model. No field is of the wrong type, none goes unread, and a fault names its field."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from preprocess_service.fronts.http.parsing import parse_json
from tandem.errors import FieldError
from tandem.options.keywords import as_numbers
from tandem.values import shown

T = TypeVar("T")
B = TypeVar("B", bound="Body")
Json = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _fields_to_check(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # Null means "not given".
        given = {name: each for name, each in given.items() if each is not None}
        if cls.model_config["extra"] != "forbid" or len(given) <= len(cls.model_fields):
            return given
        # Each unknown field would make a fault of a kilobyte, and only the first is told.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known.add(next(name for name in given if name not in known))
        return {name: each for name, each in given.items() if name in known}


class Replayed(Body):
    # Clients send a part of an answer back as it came, with its labels and whatever they derived from it.
    model_config = ConfigDict(extra="ignore")


class OneOf:
    """Marks a union whose member is chosen by the value's kind and `type`, so that a fault is that member's alone.

    An object with no `type` is the first model. Every tag has a space, which tells it from a field in a fault's path.
    """

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        choices = {tag: handler.generate_schema(member) for member in get_args(union) for tag in self._tags(member)}
        untyped = next((tag for tag in choices if tag.startswith("type ")), "an object")

        def choose(value: Any) -> str:
            if isinstance(value, dict):
                return untyped if value.get("type") is None else f"type {shown(value['type'])}"
            if isinstance(value, list):
                return "an array"
            return "a string" if isinstance(value, str) else f"the value {shown(value)}"

        return core_schema.tagged_union_schema(choices, choose, serialization=core_schema.simple_ser_schema("any"))

    @staticmethod
    def _tags(member: Any) -> list[str]:
        if member is str or get_origin(member) is Literal:
            return ["a string"]
        if get_origin(member) is Annotated:
            return ["an array"]
        return [f"type {name!r}" for name in get_args(member.model_fields["type"].annotation)]


@dataclass(frozen=True, eq=False)
class Refused:
    """Marks a field that would change the answer and cannot be honoured, `but` for the values that ask for nothing."""

    reason: str
    but: tuple[Any, ...] = ()

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> Json:
        return {"enum": [None, *self.but], "description": f"Any other value is refused: {self.reason}."}

    def _check(self, value: Any) -> Any:
        if value not in self.but:
            raise ValueError(self.reason)
        return value


def described_as(kind: Any, **notes: Any) -> WithJsonSchema:
    """For a field that is checked elsewhere."""
    return WithJsonSchema(TypeAdapter(kind).json_schema() | notes)


def _finite(value: Json) -> Json:
    # 1e999 is valid JSON, but reads as infinity, which is not.
    json.dumps(value, allow_nan=False)
    return value


def _only_text(value: Json) -> Json:
    """For `dict[str, str]`, pydantic would make a fault of each wrong value."""
    if not all(isinstance(each, str) for each in value.values()):
        raise ValueError("each of its values must be a string")
    return value


# A list of a million wrong items makes one fault.
Many = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
JsonObject = Annotated[Json, AfterValidator(_finite)]
TextsByName = Annotated[Json, AfterValidator(_only_text), described_as(dict[str, str])]
# Its value is dropped, since a body may last as long as its answer.
Ignored = Annotated[
    Any,
    AfterValidator(lambda _: None),
    WithJsonSchema({"description": "Accepted, and not used: it cannot change an answer."}),
]


def parse_body(model: type[B], data: bytes) -> B:
    return validate(model, parse_json(data))


def validate(model: type[B], value: Any) -> B:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _as_field_error(error.errors(include_url=False)[0]) from None


def read_ids(given: Any, most: int, field: str) -> Iterator[int]:
    """For a list that may have millions. pydantic or protobuf would read it while no other thread can run."""
    if not isinstance(given, list):
        raise FieldError(field, f"got {shown(given)}; must be an array of token ids")
    if len(given) > most:
        raise FieldError(field, f"got {len(given)} ids; at most {most} are allowed")
    for each in given:
        token = each if isinstance(each, int) else as_numbers(each)
        if type(token) is not int or not 0 <= token < 2**31:
            raise FieldError(field, f"holds {shown(each)}, which is not a token id")
        yield token


def _as_field_error(fault: ErrorDetails) -> FieldError:
    kind, steps, context = fault["type"], fault["loc"], fault.get("ctx", {})
    path = [step for step in steps if " " not in str(step)]
    got = f"got {shown(fault['input'])}"
    if kind == "missing":
        problem = "is missing"
    elif kind == "extra_forbidden":
        path = [*(step for step in steps[:-1] if " " not in str(step)), str(steps[-1])[:80]]
        problem = "is not a field that this server supports"
    elif kind == "union_tag_invalid":
        path += ["type"] if context["tag"].startswith("type ") and "type " in context["expected_tags"] else []
        allowed = " or ".join(tag[1:-1] for tag in context["expected_tags"].split(", "))
        problem = f"got {context['tag']}; must be {allowed}"
    elif kind == "value_error":
        problem = f"{got}; {context['error']}"
    elif kind in ("model_type", "dict_type"):
        problem = f"{got}; must be a JSON object"
    else:
        problem = f"{got}; {fault['msg'].replace('Input should', 'must')}"
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return FieldError(field or "body", problem)
