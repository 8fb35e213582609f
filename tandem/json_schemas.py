"""Rewrites a JSON schema into the part of that language which llguidance compiles."""

import re
from typing import Any

Schema = dict[str, Any]

# Free whitespace would let a model pad for ever.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_VERSIONED_UUID = re.compile(r"uuid([1-8])")
_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_A_LIST = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MOST_REFERENCES = 16
# More than the language has. What a reference points to is copied for each of its uses.
_MOST_KEYWORDS = 128
# In all the rewritten `propertyNames` of a schema, which may refer to one long list again and again.
_MOST_PATTERN_CHARACTERS = 2**20


def enforceable(root: Schema) -> Schema:
    """Drops `uniqueItems` and the formats that are only notes. Other keywords stay, to be enforced or refused."""
    room = _MOST_PATTERN_CHARACTERS

    def rewrite(given: Any) -> Any:
        nonlocal room
        if not isinstance(given, dict):
            return given
        schema = {key: value for key, value in given.items() if key != "uniqueItems"}
        for key, value in schema.items():
            if key in _HOLD_A_LIST and isinstance(value, list):
                schema[key] = [rewrite(each) for each in value]
            elif key in _HOLD_BY_NAME and isinstance(value, dict):
                schema[key] = {name: rewrite(each) for name, each in value.items()}
            elif key in _HOLD_ONE:
                schema[key] = rewrite(value)
        _rewrite_format(schema)
        if room > 0 and (pattern := _pattern_of_names(schema, root)) is not None:
            room -= len(pattern)
            del schema["propertyNames"]
            # One pattern for all the keys, because a property for each would repeat the values' schema.
            schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
            schema["additionalProperties"] = False
        return schema

    return dict(rewrite(root))


def resolved(schema: Any, root: Schema) -> Any:
    """Follows references to the root's definitions. What stands beside a reference is kept."""
    for _ in range(_MOST_REFERENCES):
        reference = schema.get("$ref") if isinstance(schema, dict) else None
        match reference.split("/", 3) if isinstance(reference, str) else None:
            case ["#", "$defs" | "definitions" as group, name] if isinstance(root.get(group), dict):
                target = root[group].get(name)
                beside = {key: value for key, value in schema.items() if key != "$ref"}
                if not isinstance(target, dict) or len(target) > _MOST_KEYWORDS:
                    break
                if (target.keys() & beside.keys()) - {"title", "description"}:
                    break
                schema = target | beside
            case _:
                break
    return schema


def _rewrite_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in _ENFORCED_FORMATS:
        return
    del schema["format"]
    if versioned := _VERSIONED_UUID.fullmatch(name):
        digit = "[0-9a-f]"
        pattern = f"^{digit}{{8}}-{digit}{{4}}-{versioned[1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"
        schema.setdefault("pattern", pattern)


def _pattern_of_names(schema: Schema, root: Schema) -> str | None:
    """What its `propertyNames` allows, if a pattern can take their place."""
    names = resolved(schema.get("propertyNames"), root)
    if not isinstance(names, dict) or "properties" in schema or "patternProperties" in schema:
        return None
    match {key: value for key, value in names.items() if key not in ("type", "title", "description")}:
        case {"enum": list(keys), **others} if not others:
            return _one_of(keys)
        case {"const": key, **others} if not others:
            return _one_of([key])
        case {"pattern": str(pattern), **others} if not others:
            return pattern
    return None


def _one_of(keys: list[Any]) -> str:
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", str(key)) for key in keys)
    return f"^({'|'.join(escaped)})$"
