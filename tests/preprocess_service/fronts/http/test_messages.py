"""/v1/messages, through Anthropic's package."""

import anthropic
import grpc
import pytest

from tandem.errors import RequestError
from tests.support.agents import CALL, COLOGNE, CONTEXT, RECITE, Weather, say

TOOLS = [{"name": "Weather", "input_schema": Weather.model_json_schema()}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
SCRIPT = f"<think>Ask.</think>Wait.\n{CALL}"


def options(server, messages, extra=RECITE, **more):
    return {"model": server.model, "messages": messages, "max_tokens": 300, "extra_body": extra} | more


def create(server, *arguments, **more):
    return server.anthropic.messages.create(**options(server, *arguments, **more))


def test_text_and_counts(agent):
    prompt = {"system": "Be brief. " * 10, "tools": TOOLS}
    create(agent, say("Hello"), **prompt)
    message = create(agent, say("Hello"), **prompt)
    assert ([block.text for block in message.content], message.stop_reason) == (["Hello"], "end_turn")
    count = agent.anthropic.messages.count_tokens(model=agent.model, messages=say("Hello"), **prompt)
    assert message.usage.cache_read_input_tokens > 0
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count.input_tokens


def test_a_count_may_pass_the_context(agent):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(agent, say("x" * CONTEXT))
    assert agent.anthropic.messages.count_tokens(model=agent.model, messages=say("x" * CONTEXT)).input_tokens > CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(agent, stream):
    def send(messages):
        given = options(agent, messages, tools=TOOLS, thinking=THINKING)
        if not stream:
            return agent.anthropic.messages.create(**given)
        with agent.anthropic.messages.stream(**given) as events:
            return events.get_final_message()

    first = send(say(SCRIPT))
    thought, text, call = first.content
    assert (thought.thinking, text.text, Weather(**call.input)) == ("Ask.", "Wait.", COLOGNE)
    assert first.stop_reason == "tool_use" and thought.signature
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "«Mild.»"}]}
    assert send([*say(SCRIPT), {"role": "assistant", "content": first.content}, result]).content[0].text == "Mild."


def test_the_order_of_events(agent):
    events = list(create(agent, say(SCRIPT), tools=TOOLS, thinking=THINKING, stream=True))
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *("content_block_start", "content_block_stop") * 3,
        *("message_delta", "message_stop"),
    ]
    deltas = dict.fromkeys((event.index, event.delta.type) for event in events if event.type == "content_block_delta")
    assert list(deltas) == [(0, "thinking_delta"), (0, "signature_delta"), (1, "text_delta"), (2, "input_json_delta")]


def test_a_budget_ends_the_thought(agent):
    thinking = {"type": "enabled", "budget_tokens": 12}
    message = create(agent, say(f"<think>{'z' * 100}</think>Done."), thinking=thinking, max_tokens=40)
    assert 0 < message.content[0].thinking.count("z") <= 12


def test_a_forced_tool_and_a_schema(agent):
    choice = {"type": "tool", "name": "Weather"}
    tools = [TOOLS[0] | {"input_schema": Weather.model_json_schema() | {"additionalProperties": False}}]
    [call] = create(agent, say("No."), {"seed": 1}, tools=tools, tool_choice=choice).content
    assert call.input.keys() == Weather(**call.input).model_fields_set
    parsed = agent.anthropic.messages.parse(**options(agent, say("No."), {"seed": 1}), output_format=Weather)
    assert isinstance(parsed.parsed_output, Weather)


def test_why_it_stopped(agent):
    stopped = create(agent, say("one; two. three"), stop_sequences=[".", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", ";")
    assert create(agent, say("abc"), max_tokens=2).stop_reason == "max_tokens"
    assert [block.text for block in create(agent, say("")).content] == [""]


def test_blocks_become_turns_and_the_last_is_continued(puppet):
    cached = {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "no"}], "is_error": True}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "user", "content": [{"type": "text", "text": "there"} | cached]},
        {"role": "assistant", "content": [thought, {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        {"role": "assistant", "content": "Well,"},
    ]
    create(puppet, messages, None, system=[{"type": "text", "text": "Be brief."} | cached])
    assert puppet.engine.next().request.inputs.prompt == (
        '<s>system: Be brief.\nuser: Hi\nthere\nassistant: <think>Hm.</think><tool_call>{"name": "f", "arguments": '
        '{"a": 1}}</tool_call>\ntool t: Error:\nno\nuser: So?\nassistant: Well,'
    )


@pytest.mark.parametrize(("more", "ending"), [({}, "<think></think>"), ({"thinking": {"type": "adaptive"}}, ": ")])
def test_thinking_is_off_until_it_is_asked_for(puppet, more, ending):
    create(puppet, say("a"), None, **more)
    assert puppet.engine.next().request.inputs.prompt.endswith(ending)


def test_errors_have_the_form_of_that_api(agent):
    def failure(client=agent.anthropic, **more):
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**options(agent, say("a")) | more)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"], caught.value.body["error"]["message"]

    assert failure(agent.anthropic.with_options(api_key="mallory"))[:2] == (401, "authentication_error")
    assert failure(model="other")[:2] == (404, "not_found_error")
    status, kind, message = failure(messages=[{"role": "user", "content": [{"type": "text"}]}])
    assert (status, kind, message) == (400, "invalid_request_error", "messages[0].content[0].text: is missing")


def test_a_stream_that_breaks_ends_with_an_error(puppet):
    puppet.engine.script = lambda submission: submission.send({"text_bytes": b"a", "token_ids": [5]})
    with create(puppet, say("a"), None, stream=True) as stream, pytest.raises(anthropic.APIError, match="it broke"):
        puppet.engine.next().fail(RequestError(grpc.StatusCode.INTERNAL, "it broke"))
        list(stream)


def test_models(agent):
    assert [model.id for model in agent.anthropic.models.list()] == [agent.model]
