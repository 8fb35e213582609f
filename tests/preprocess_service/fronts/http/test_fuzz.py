"""Seeded changes to good bodies. Each gets an answer of the client's own types, or a refusal that names a field."""

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tandem.options.keywords import KEYWORDS
from tests.support.agents import Weather, call
from tests.support.changed_bodies import changed, encoded

ROUNDS = 150
SCHEMA = Weather.model_json_schema()
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
TEXT = {"type": "text", "text": "a"}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "b"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
RESPONSE = {
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"text": "a"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "b"},
    ],
    "tools": [{"type": "function"} | FUNCTION],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "top_logprobs": 1,
    "truncation": "auto",
}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [TEXT, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["a"],
}
COMPLETION = {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "n": 2, "logit_bias": {"5": 1}, "stop": ["a"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
# By path: a good body, and the types of its answer and of its events.
GOOD = {
    "/v1/completions": (COMPLETION | FORMAT | {"stop_token_ids": [5], "prompt_logprobs": 1}, dict, dict),
    "/v1/chat/completions": (CHAT | {"tool_choice": "required", "logprobs": True}, ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (RESPONSE, Response, ResponseStreamEvent),
    "/v1/messages": (MESSAGE, Message, RawMessageStreamEvent),
    "/v1/messages/count_tokens": (MESSAGE, dict, None),
    "/tokenize": (CHAT | {"return_token_strs": True, "chat_template_kwargs": {"enable_thinking": False}}, dict, None),
    "/detokenize": ({"tokens": [5, 6]}, dict, None),
}


@pytest.mark.parametrize("path", GOOD)
def test_no_body_breaks_the_server(agent, path):
    good, whole, event = GOOD[path]
    whole, event, statuses = TypeAdapter(whole), event and TypeAdapter(event), set()
    for seed in range(ROUNDS):
        body = changed(good, seed, KEYWORDS)
        if event:
            body |= {"max_new_tokens": 2, "stream": seed % 2 == 1, "seed": seed}
        answer = call(agent, path, encoded(body))
        statuses.add(answer.status)
        assert answer.status in (200, 400), (body, answer.data)
        if answer.status == 400:
            field = answer.json["error"]["message"].partition(": ")[0]
            assert not field.startswith(("config", "prompt.", "output.", "layout")), (body, answer.data)
        elif answer.json:
            whole.validate_python(answer.json)
        else:
            for line in answer.data.splitlines():
                if line.startswith(b"data: {"):
                    event.validate_json(line.removeprefix(b"data: "))
    assert statuses == {200, 400}
    assert "Traceback" not in agent.log()
