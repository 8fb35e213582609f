"""A request's tools, and what their schemas say of each argument."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tandem.json_schemas import Schema, resolved

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_PLAIN_KEY = re.compile(r"[\w.-]{1,200}")
_FOREIGN_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_ALTERNATIVES = 64


class Member(NamedTuple):
    # None stands for any number of members, of any names.
    key: str | None
    schema: Any
    is_required: bool


class Words(NamedTuple):
    """A string that needs no JSON to be kept to its schema."""

    # None: any text.
    choices: list[str] | None
    may_be_null: bool


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    # Whether a grammar holds its calls to its parameters.
    is_enforced: bool

    @cached_property
    def own_members(self) -> list[Member] | None:
        """The arguments that a grammar allows. None if only JSON can spell them."""
        if not self.is_enforced:
            return self.members({})
        # A part of the schema is compiled with the root's definitions, but not with the rest of the root.
        return None if _FOREIGN_REFERENCE.search(json.dumps(self.parameters)) else self.members(self.parameters)

    def members(self, given: Any) -> list[Member] | None:
        """Of an object whose schema says no more than which members it has."""
        schema = self.keywords(given)
        if schema is None or schema.keys() - {"type", "properties", "required", "additionalProperties"}:
            return None
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        if not properties and (others := schema.get("additionalProperties", "properties" not in schema)) is not False:
            return [Member(None, others, False)]
        if not all(map(_PLAIN_KEY.fullmatch, properties)):
            return None
        needed = set(required)
        return [Member(key, value, key in needed) for key, value in properties.items()]

    def argument(self, key: str) -> Any:
        schema = resolved(self.parameters, self.parameters)
        properties = schema.get("properties")
        if isinstance(properties, dict) and key in properties:
            return properties[key]
        return schema.get("additionalProperties")

    def keywords(self, given: Any) -> Schema | None:
        """Those of a schema that limit its values."""
        schema = resolved({} if given is True else given, self.parameters)
        return {key: value for key, value in schema.items() if key not in _NOTES} if isinstance(schema, dict) else None

    def words(self, given: Any) -> Words | None:
        alternatives = self._alternatives(given)
        others = [each for each in alternatives if each != {"type": "null"}]
        may_be_null = len(others) < len(alternatives)
        match others:
            case [{"type": "string", **rest}] if not rest:
                return Words(None, may_be_null)
            case [{"enum": [_, *_] as choices, **rest}] if rest in ({}, {"type": "string"}):
                return Words(list(choices), may_be_null) if all(isinstance(each, str) for each in choices) else None
        return None

    def types(self, given: Any) -> set[str]:
        """Empty if the schema does not say."""
        types = set()
        for each in self._alternatives(given):
            values = each["enum"] if isinstance(each.get("enum"), list) else [each["const"]] if "const" in each else []
            types |= {str(each["type"])} if "type" in each else {_TYPES.get(type(value), "null") for value in values}
        return types

    def _alternatives(self, given: Any) -> list[Schema]:
        match schema := self.keywords(given) or {}:
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest} if not rest:
                return [self.keywords(each) or {} for each in options[:_MOST_ALTERNATIVES]]
            case {"type": list(names), **rest}:
                return [rest | {"type": name} for name in names[:_MOST_ALTERNATIVES]]
        return [schema]


class ToolUse(NamedTuple):
    """What a request lets the model do with its tools."""

    tools: dict[str, Tool]
    is_forced: bool = False
    once: bool = False
