"""Reads a request's tool choice: it hides the tools, leaves them to the model, or forces a call."""

from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.tools import Tool, ToolUse
from preprocess_service.prompts.tools import read_tool
from tandem.errors import FieldError
from tandem.json_schemas import enforceable
from tandem.v1 import generation_pb2 as pb

_TOOLS = "prompt.chat.tools"


def uses_tools(request: pb.GenerateRequest) -> bool:
    return bool(request.prompt.chat.tools or request.tool_choice.ListFields())


def apply_tool_choice(request: pb.GenerateRequest, calls: CallFormat, max_length: int) -> ToolUse | None:
    """Takes the tools out of the request if the model is not to see them."""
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
    tools: dict[str, Tool] = {}
    for index, text in enumerate(chat.tools):
        tool = _read(text, f"{_TOOLS}[{index}]", calls, is_forced)
        if tools.setdefault(tool.name, tool) is not tool:
            raise FieldError(f"{_TOOLS}[{index}]", f"repeats the name {tool.name[:80]!r}; each tool needs its own")
    if choice.name:
        if choice.name not in tools:
            raise FieldError("tool_choice.name", f"got {choice.name[:80]!r}; must be one of {', '.join(tools)}")
        tools = {choice.name: tools[choice.name]}
    constraint = request.config.constraint.WhichOneof("kind")
    if is_forced and request.config.HasField("constraint"):
        raise FieldError("tool_choice", "forces a call, so it cannot be combined with another constraint")
    if constraint not in (None, "json_schema") and any(tool.is_enforced for tool in tools.values()):
        raise FieldError(f"config.constraint.{constraint}", "cannot be combined with a strict tool; json_schema can")
    return ToolUse(tools, is_forced, once=bool(choice.name) or choice.single_call)


def _read(text: str, field: str, calls: CallFormat, is_forced: bool) -> Tool:
    function = read_tool(text, field)["function"]
    name, parameters = function["name"], function.get("parameters") or {"additionalProperties": False}
    if not calls.quotes_names and not (name and NAME.fullmatch(name)):
        problem = "this model's calls cannot spell a name with spaces, commas, brackets or quotes"
        raise FieldError(field, f"has the name {name[:80]!r}; {problem}")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise FieldError(field, "has parameters that are not the JSON schema of an object")
    try:
        return Tool(name, enforceable(parameters), is_forced or bool(function.get("strict")))
    except RecursionError:
        raise FieldError(field, "has parameters that are nested too deeply") from None
