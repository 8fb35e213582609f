"""Applies a request's tool choice: hides its tools, leaves them to the model, or forces a call with a grammar."""

import json
from typing import Any

from preprocess_service.answers.tool_calls import CLOSE, OPEN, CallParser
from preprocess_service.prompts.tools import read_tool
from tandem.errors import FieldError
from tandem.v1 import generation_pb2 as pb
from tandem.vocabulary import Vocabulary

_TOOLS = "prompt.chat.tools"


def uses_tools(request: pb.GenerateRequest) -> bool:
    return bool(request.prompt.chat.tools or request.tool_choice.ListFields())


def apply_tool_choice(request: pb.GenerateRequest, vocabulary: Vocabulary, max_length: int) -> CallParser | None:
    """Changes the request, and returns the parser for its answer."""
    choice, chat = request.tool_choice, request.prompt.chat
    if choice.mode not in pb.ToolMode.values():
        raise FieldError("tool_choice.mode", f"got {choice.mode}; must be one of {', '.join(pb.ToolMode.keys())}")
    if choice.name and choice.mode in (pb.TOOL_MODE_AUTO, pb.TOOL_MODE_NONE):
        raise FieldError("tool_choice.name", "forces a call, so the mode must be REQUIRED or unset")
    if choice.mode == pb.TOOL_MODE_NONE:
        if chat.tools:
            chat.ClearField("tools")
        return None
    if not chat.tools:
        raise FieldError("tool_choice", "needs a chat prompt with tools")
    if (length := sum(map(len, chat.tools))) > max_length:
        raise FieldError(_TOOLS, f"got {length} characters; at most {max_length} are allowed")

    is_forced = bool(choice.name) or choice.mode == pb.TOOL_MODE_REQUIRED
    schemas = _schemas(list(chat.tools), is_forced)
    if choice.name:
        if choice.name not in schemas:
            raise FieldError("tool_choice.name", f"got {choice.name[:80]!r}; must be one of {', '.join(schemas)}")
        schemas = {choice.name: schemas[choice.name]}
    special = {vocabulary.pieces[token].decode(errors="replace"): token for token in vocabulary.special_ids}
    if is_forced:
        if request.config.HasField("constraint"):
            raise FieldError("tool_choice", "forces a call, so it cannot be combined with another constraint")
        request.config.constraint.grammar = _grammar(schemas, special, once=bool(choice.name) or choice.single_call)
    elif choice.single_call:
        request.config.stop_strings.values.append(CLOSE)

    # Some tokenizers make the tags special tokens, which the text would otherwise leave out.
    if OPEN in special and not request.output.keep_special_tokens:
        request.output.keep_special_tokens = True
        return CallParser(schemas, special.keys() - {OPEN, CLOSE, ""})
    return CallParser(schemas)


def _schemas(tools: list[str], is_forced: bool) -> dict[str, dict[str, Any]]:
    schemas = {}
    for index, text in enumerate(tools):
        field = f"{_TOOLS}[{index}]"
        function = read_tool(text, field)["function"]
        name = function["name"]
        if name in schemas:
            raise FieldError(field, f"repeats the name {name[:80]!r}; each tool needs its own")
        if function.get("strict") and not is_forced:
            raise FieldError(field, "is strict, which is enforced only when tool_choice requires or names a tool")
        schemas[name] = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(schemas[name], dict) or schemas[name].get("type", "object") != "object":
            raise FieldError(field, "has parameters that are not the JSON schema of an object")
    return schemas


def _grammar(schemas: dict[str, dict[str, Any]], special: dict[str, int], *, once: bool) -> str:
    opening, closing = (f"<[{special[tag]}]>" if tag in special else json.dumps(tag) for tag in (OPEN, CLOSE))
    any_tool = " | ".join(f"tool{index}" for index in range(len(schemas)))
    rules = [
        "start: call" if once else r'start: call ("\n" call)*',
        rf'call: {opening} "\n" ({any_tool}) "}}\n" {closing}',
    ]
    # Each schema is a rule of its own, so that its $refs keep their root.
    for index, (name, schema) in enumerate(schemas.items()):
        head = f'{{"name": {json.dumps(name)}, "arguments": '
        arguments = schema | {"type": "object", "x-guidance": {"whitespace_pattern": " "}}
        rules += [f"tool{index}: {json.dumps(head)} args{index}", f"args{index}: %json {json.dumps(arguments)}"]
    return "\n".join(rules)
