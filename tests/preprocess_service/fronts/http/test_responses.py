"""/v1/responses, through the official package."""

from unittest.mock import Mock

import grpc
import openai
import pytest

from preprocess_service.fronts.http.dialects.responses.answer import ResponseAnswer
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.running import Piece, PromptFacts
from tandem.errors import RequestError
from tandem.v1.generation_pb2 import GetModelInfoResponse
from tandem.v1.outputs_pb2 import GenerateResponse
from tests.support.agents import CALL, COLOGNE, COLOGNE_JSON, CONTEXT, RECITE, Weather, say

TOOLS = [openai.pydantic_function_tool(Weather)]
SCRIPT = f"<think>Ask.</think>Wait.\n{CALL}"


def respond(server, given, extra=RECITE, **options):
    return server.openai.responses.create(model=server.model, input=given, extra_body=extra, **options)


def test_text_and_usage(agent):
    response = respond(agent, "«Hello»", instructions="Be brief.", metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == ("Hello", "completed", {"a": "b"})
    count = agent.openai.responses.input_tokens.count(model=agent.model, input="«Hello»", instructions="Be brief.")
    assert response.usage.input_tokens == count.input_tokens


def test_a_tool_loop(agent):
    options = {"model": agent.model, "tools": TOOLS, "extra_body": RECITE}
    first = agent.openai.responses.parse(input=say(SCRIPT), **options)
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text, call.parsed_arguments) == ("Ask.", "Wait.", COLOGNE)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "«Mild.»"}
    assert agent.openai.responses.parse(input=[*say(SCRIPT), *first.output, result], **options).output_text == "Mild."


def test_events_build_the_same_response(agent):
    options = {"model": agent.model, "input": say(SCRIPT), "tools": TOOLS, "extra_body": RECITE}
    with agent.openai.responses.stream(**options) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [kind for kind in kinds if not kind.endswith(".delta")] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    for kind, whole in (
        ("reasoning_text", "Ask."),
        ("output_text", "Wait."),
        ("function_call_arguments", COLOGNE_JSON),
    ):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == whole
    assert [item.status for item in final.output] == ["completed"] * 3
    assert final.output[2].parsed_arguments == COLOGNE
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens


def test_structured_output(agent):
    response = agent.openai.responses.parse(
        model=agent.model, input="Any", text_format=Weather, extra_body={"seed": 1}, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Weather)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_the_text(agent, stream):
    options = {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    answer = respond(agent, "«<think>ab</think>ab»", stream=stream, **options)
    *scores, _end = (list(answer)[-1].response if stream else answer).output[-1].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in scores] == [("a", 2), ("b", 2)]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_leave_out_the_calls(agent, stream):
    tools = [{"type": "function", "name": "Weather"}]
    answer = respond(agent, say(f"ab\n{CALL}"), tools=tools, top_logprobs=1, stream=stream)
    text, call = (list(answer)[-1].response if stream else answer).output
    assert ([each.token for each in text.content[0].logprobs], call.name) == (["a", "b"], "Weather")


@pytest.mark.parametrize("calls", [False, True])
def test_logprobs_of_text_that_is_held_back_wait_with_it(calls):
    """A slow reader gets several tokens in one chunk, whose last ones may open a call."""
    body = ResponseBody(input="a", top_logprobs=1, stream=True)
    answer = ResponseAnswer(body, Mock(model_info=GetModelInfoResponse))
    rest = {"tool_call_fragments": [{"id": "1", "name": "Weather"}]} if calls else {"text": "\n<c"}
    for tokens, output in (("ab\n<", {"text": "ab"}), ("c", rest)):
        scores = [{"token": {"piece": each.encode()}} for each in tokens]
        list(answer.events(Piece(PromptFacts(0), GenerateResponse(outputs=[output | {"logprobs": scores}]), 0)))
    list(answer.closing_events())
    (part,) = answer.result()["output"][0]["content"]
    assert "".join(each["token"] for each in part["logprobs"]) == part["text"] == ("ab" if calls else "ab\n<c")


def test_a_call_that_is_cut_off_is_incomplete(agent):
    *_, last = respond(
        agent, say(CALL), tools=[{"type": "function", "name": "Weather"}], max_output_tokens=60, stream=True
    )
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in last.response.output] == [("function_call", "incomplete")]


def test_items_become_turns(puppet):
    items = [
        {"role": "developer", "content": "Two."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "fg"),
        *({"type": "function_call_output", "call_id": name, "output": "ok"} for name in "fg"),
    ]
    respond(puppet, items, None, instructions="One.", reasoning={"effort": "high"})
    calls = "".join(f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in "fg")
    assert puppet.engine.next().request.inputs.prompt == (
        f"<s>effort: high\nsystem: One.\nTwo.\nuser: Hi\nassistant: <think>Hm.</think>Wait.{calls}\n"
        "tool f: ok\ntool g: ok\nassistant: "
    )


def test_truncation_drops_the_oldest_turns(agent):
    turns = [*say("x" * CONTEXT), {"role": "assistant", "content": "No."}, *say("Yes.")]
    with pytest.raises(openai.BadRequestError) as caught:
        respond(agent, turns)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    assert respond(agent, turns, truncation="auto").output_text == "Yes."


def test_a_stream_that_breaks_ends_as_failed(puppet):
    puppet.engine.script = lambda submission: submission.send({"text_bytes": b"a", "token_ids": [5]})
    with respond(puppet, "a", None, stream=True) as stream:
        puppet.engine.next().fail(RequestError(grpc.StatusCode.INTERNAL, "it broke"))
        *_, last = stream
    assert (last.type, last.response.error.message) == ("response.failed", "it broke")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the earlier input and output items"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "stores nothing"),
        ({"background": True}, "background", "stream"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type", "input_text"),
        ({"max_output_tokens": -1}, "max_output_tokens", "-1"),
        ({"n": 2}, "n", "one output"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "x"),
    ],
)
def test_a_refusal_names_its_field(agent, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(agent, "a", fields)
    assert caught.value.param == param and words in caught.value.message
