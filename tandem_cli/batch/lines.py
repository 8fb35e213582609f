"""What a record of the input asks for, and the line that answers it."""

import hashlib
import json
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, is_dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from grpc import StatusCode

from tandem.errors import RequestError, first_line
from tandem.options.keywords import OPENAI_NAMES, PARTS
from tandem.v1.generation_pb2 import GenerateRequest
from tandem.values import to_str
from tandem_client import Options
from tandem_client.config import _UNSERVED
from tandem_client.errors import from_failure
from tandem_client.prompt_forms import PROMPT_KEYS
from tandem_client.records import Record, Row, first_question
from tandem_client.requests import build_request, lacks_prompt
from tandem_client.results import read_result

Json = dict[str, Any]
# Calls the RPC of that name. It gives a request with no model the server's, and raises RequestError.
Send = Callable[[str, Any], Awaitable[Any]]

_OWN_KEYS = ("id", "model", "conversations")
# The client refuses those that it does not take, and says what to use instead.
_KEYWORDS = frozenset([*Options.__annotations__, *PROMPT_KEYS, *OPENAI_NAMES, *PARTS, *_UNSERVED, *_OWN_KEYS])
_TYPO_LIKENESS = 0.85


@dataclass(frozen=True)
class Defaults:
    """What the command's flags add to every line."""

    options: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    chat: bool = False
    system: str | None = None
    # Fields that are data, although they are named like options.
    keep: Collection[str] = ()

    def with_model(self, asked: Json) -> Json:
        return asked | {"model": self.model} if self.model and asked.get("model") in (None, "") else asked

    def with_system(self, messages: Any) -> Any:
        if self.system is None or not isinstance(messages, list):
            return messages
        if any(isinstance(each, dict) and each.get("role") in ("system", "developer") for each in messages):
            return messages
        return [{"role": "system", "content": self.system}, *messages]


@dataclass(slots=True)
class Line:
    # What names it in its result: its id, or else its place.
    label: Json
    # All that decides its result, flags included.
    asked: Json = field(default_factory=dict)
    # Its fields that ask for nothing, which the result repeats.
    extra: Json = field(default_factory=dict)
    # Why it cannot be sent.
    problem: str | None = None
    is_openai: bool = False

    @property
    def digest(self) -> str:
        """Tells a rerun whether a result still answers this line."""
        text = json.dumps([self.label, self.asked, self.extra, self.problem], sort_keys=True)
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


class Format(Protocol):
    async def answer(self, line: Line) -> Json:
        """Raises RequestError, for `failure`."""

    def failure(self, line: Line, error: RequestError) -> Json: ...


def place_of(record: Record) -> Json:
    return {"line": record.line} | ({} if record.item is None else {"item": record.item})


def name_of(label: Json) -> str:
    return ", ".join(f"{key} {value!r:.80}" for key, value in label.items())


def is_id(value: Any) -> bool:
    return type(value) in (str, int) and value != ""


def read_line(record: Record, defaults: Defaults) -> Line:
    line = Line(place_of(record))
    try:
        if record.problem or not isinstance(record.value, str | dict):
            line.asked = {"text": record.value}
            raise ValueError(record.problem or f"must be a JSON object or text; got {record.value!r:.80}")
        _sort_fields({"prompt": record.value} if isinstance(record.value, str) else record.value, line, defaults.keep)
        if (name := line.asked.pop("id", None)) not in (None, ""):
            if not is_id(name):
                raise ValueError(f"has the id {name!r:.80}; it must be text or an integer")
            line.label = {"id": name}
        _apply(defaults, line)
    except ValueError as error:
        line.problem = f"The line {error}"
    return line


def _sort_fields(fields: Json, line: Line, keep: Collection[str]) -> None:
    is_row = isinstance(fields, Row)
    for key, value in fields.items():
        name = key.strip().lower()
        if name in keep or not (name in ("id", "prompt") if is_row else _is_meant_as_option(name)):
            line.extra[key] = value
        elif name in line.asked:
            raise ValueError(f"has two fields named {name!r}")
        elif value is not None:
            # pandas writes 5.0 in a column of integers that has gaps.
            is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            line.asked[name] = int(value) if is_whole else value


@lru_cache(1024)
def _is_meant_as_option(name: str) -> bool:
    """A misspelt option counts, so that it is refused and not passed over as data."""
    return name in _KEYWORDS or bool(get_close_matches(name, _KEYWORDS, 1, _TYPO_LIKENESS))


def _apply(defaults: Defaults, line: Line) -> None:
    asked = line.asked
    if isinstance(asked.get("conversations"), list) and "prompt" not in asked:
        asked["prompt"] = first_question(asked.pop("conversations"))
    if asked.get("prompt") == "" and len(asked) == 1:
        raise ValueError("has an empty prompt")
    as_chat = defaults.chat or defaults.system is not None
    if as_chat and isinstance(asked.get("prompt"), str) and "messages" not in asked:
        asked["messages"] = [{"role": "user", "content": asked.pop("prompt")}]
    if "messages" in asked:
        asked["messages"] = defaults.with_system(asked["messages"])
    line.asked = defaults.with_model({**defaults.options, **asked})


def request_of(line: Line) -> GenerateRequest:
    options = dict(line.asked)
    if "timeout" in options:
        raise ValueError("timeout is not for one line: use max_time, or --timeout for all")
    model = to_str(options.pop("model", ""), "model")
    request = build_request(None, options, model)
    if lacks_prompt(request):
        raise ValueError('The line needs a "prompt" or "messages"')
    return request


class NativeLines:
    """Lines of the client's keywords."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def answer(self, line: Line) -> Json:
        try:
            request = request_of(line)
        except Exception as error:
            # Whatever JSON a line holds, and whatever that raises, the fault is the line's.
            raise RequestError(StatusCode.INVALID_ARGUMENT, first_line(error)) from None
        result = read_result(await self._send("Generate", request))
        first = {"text": ""} | _plain(result.first)
        del first["index"]
        if not first["reasoning"]:
            del first["reasoning"]
        outputs = result.outputs if len(result.outputs) > 1 else None
        rest = _plain({"outputs": outputs, "prompt_logprobs": result.prompt_logprobs, "usage": result.usage})
        rest |= _plain({name: getattr(result, name) for name in ("encoder_hidden_states", "encoder_attentions")})
        return _finished(line, first | rest | {"model": request.model})

    def failure(self, line: Line, error: RequestError) -> Json:
        at_fault = from_failure(error.to_failure()).field
        return _finished(line, {"error": {"code": error.code.name, "message": error.message, "field": at_fault}})


def _finished(line: Line, body: Json) -> Json:
    return line.label | body | ({"extra": _finite(line.extra)} if line.extra else {}) | {"digest": line.digest}


def _finite(value: Json) -> Any:
    """Python and pandas write NaN, which is not JSON."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _plain(value: Any) -> Any:
    """As JSON, without what is absent or empty."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if is_dataclass(value):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, dict):
        plain = {name: _plain(each) for name, each in value.items()}
        return {name: each for name, each in plain.items() if value[name] is not None and each not in ([], {})}
    if isinstance(value, list):
        return value if value and type(value[0]) is int else [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if isinstance(value, float) and not math.isfinite(value) else value
