"""Lines of OpenAI's batch files. Their bodies are the HTTP front's, and so is the code that translates them."""

from types import ModuleType
from typing import Any

from tandem.errors import RequestError
from tandem.options.keywords import OPENAI_NAMES
from tandem_cli.batch.lines import Defaults, Json, Line, Send, is_id, place_of
from tandem_client.records import Record, Row

# The result's id carries the line's digest, for which the format has no field.
ID_PREFIX = "batch_req_"
_FIELDS = ("custom_id", "method", "url", "body")
_ALIASES = OPENAI_NAMES | {
    "max_output_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop_strings",
}
_CHAT_URL = "/v1/chat/completions"
_URLS_THAT_DO_NOT_GENERATE = ("/v1/embeddings", "/v1/rerank")


def is_openai(value: Any) -> bool:
    if not isinstance(value, dict) or isinstance(value, Row) or value.keys() & {"prompt", "messages"}:
        return False
    return "custom_id" in value or value.keys() >= {"url", "body"}


def read_openai_line(record: Record, defaults: Defaults) -> Line:
    given = record.value
    line = Line(place_of(record), given, is_openai=True)
    if is_id(given.get("custom_id")):
        line.label = {"custom_id": given["custom_id"]}
    line.problem = _problem_of(given)
    if line.problem is None:
        body = dict(given["body"])
        if given["url"] in _URLS_THAT_DO_NOT_GENERATE:
            defaults = Defaults(model=defaults.model)
        if given["url"] == _CHAT_URL and "messages" in body:
            body["messages"] = defaults.with_system(body["messages"])
        elif defaults.system is not None or (defaults.chat and "prompt" in body):
            line.problem = f"--chat and --system apply to a line of this format only if its url is {_CHAT_URL}"
        own = {_ALIASES.get(name, name) for name, value in body.items() if value is not None}
        flags = {name: value for name, value in defaults.options.items() if name not in own}
        line.asked = {"url": given["url"], "body": defaults.with_model(body | flags)}
    return line


def _problem_of(given: Json) -> str | None:
    if unknown := given.keys() - set(_FIELDS):
        return f"{min(unknown)!r:.80} is not a field of a batch line, which has {', '.join(_FIELDS)}"
    rules = {
        "custom_id": (is_id(given.get("custom_id")), "text"),
        "method": (given.get("method", "POST") == "POST", '"POST"'),
        "url": (isinstance(given.get("url"), str), f"a path such as {_CHAT_URL}"),
        "body": (isinstance(given.get("body"), dict), "a JSON object"),
    }
    broken = (f"{name} must be {rule}; got {given.get(name)!r:.80}" for name, (ok, rule) in rules.items() if not ok)
    return next(broken, None)


def load_dialects() -> ModuleType:
    """They take seconds to import, and the base install lacks what they need."""
    try:
        from preprocess_service.fronts.http import offline
    except ModuleNotFoundError as error:
        problem = f"Lines of OpenAI's format need {error.name}, which is not installed"
        raise ValueError(f'{problem}: pip install "tandem-llm[preprocess]"') from None
    return offline


class OpenAILines:
    def __init__(self, send: Send) -> None:
        self._dialects = load_dialects()
        self._front = self._dialects.OfflineFront(send)

    async def answer(self, line: Line) -> Json:
        body = await self._front.answer(line.asked["url"], line.asked["body"])
        return _finished(line, _response(200, body, line), None)

    def failure(self, line: Line, error: RequestError) -> Json:
        """As at OpenAI, a refused request has a response, and only what was no request has an error."""
        if line.problem:
            return _finished(line, None, {"code": "invalid_line", "message": line.problem})
        status, body = self._dialects.describe_failure(line.asked["url"], error)
        return _finished(line, _response(status, body, line), None)


def _response(status: int, body: Json, line: Line) -> Json:
    return {"status_code": status, "request_id": f"req_{line.digest}", "body": body}


def _finished(line: Line, response: Json | None, error: Json | None) -> Json:
    return {"id": ID_PREFIX + line.digest, "custom_id": None} | line.label | {"response": response, "error": error}
