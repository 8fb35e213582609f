"""Chat completions as agents use them, through the official package."""

import json
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.agents import CALL, COLOGNE, COLOGNE_JSON, CONTEXT, RECITE, Weather, say

TOOLS = [openai.pydantic_function_tool(Weather)]


def chat(server, messages, extra=None, **options):
    return server.openai.chat.completions.create(model=server.model, messages=messages, extra_body=extra, **options)


def test_a_call_inside_a_thought_is_no_call(agent):
    messages = say(f"<think>Maybe {CALL}</think>No.")
    answer = chat(agent, messages, RECITE, tools=TOOLS)
    [choice] = answer.choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("No.", None, "stop")
    assert choice.message.reasoning == choice.message.reasoning_content == f"Maybe {CALL}"
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens
    deltas = [chunk.choices[0].delta for chunk in chat(agent, messages, RECITE, tools=TOOLS, stream=True)]
    for name, whole in (("reasoning", f"Maybe {CALL}"), ("reasoning_content", f"Maybe {CALL}"), ("content", "No.")):
        assert "".join(getattr(delta, name, None) or "" for delta in deltas) == whole


def test_calls_stream_in_fragments_and_their_results_are_taken_back(agent):
    messages = say(f"<think>Ask.</think>Wait.\n{CALL}\n{CALL}")
    options = {"model": agent.model, "tools": TOOLS, "extra_body": RECITE}
    with agent.openai.chat.completions.stream(messages=messages, **options) as stream:
        events = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    assert "".join(event.arguments_delta for event in events if event.index == 1) == COLOGNE_JSON
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert [call.function.parsed_arguments for call in calls] == [COLOGNE] * 2
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "«Mild.»"} for call in calls]
    after = agent.openai.chat.completions.parse(messages=[*messages, choice.message, *results], **options)
    assert after.choices[0].message.content == "Mild."


def test_a_strict_tool_under_auto_leaves_text_free_and_holds_a_call_to_its_schema(agent):
    assert chat(agent, say("Just text."), RECITE, tools=TOOLS).choices[0].message.content == "Just text."
    answer = chat(agent, say(CALL.replace("Köln", "Paris")), RECITE, tools=TOOLS, parallel_tool_calls=False)
    [call] = answer.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Köln", "Oslo")


@pytest.mark.parametrize(
    ("is_strict", "extra"),
    [
        (False, {"min_tokens": 400}),
        (True, {"min_tokens": 400}),
        (False, {"ignore_eos": True}),
        (False, {"json_schema": {"type": "object"}}),
        (True, {"num_beams": 2, "length_penalty": 0}),
    ],
    ids=str,
)
def test_a_single_call_ends_the_output_but_not_from_inside_a_thought(agent, is_strict, extra):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": is_strict}}]
    # No grammar may touch a call that is not strict, so it can be spaced in any way.
    call = CALL if is_strict or "json_schema" in extra else CALL.replace("\n", "")
    messages = say(f"<think></tool_call></think>{call}\n{call}")
    [choice] = chat(agent, messages, RECITE | extra, tools=tools, parallel_tool_calls=False, max_tokens=400).choices
    assert (choice.message.reasoning, choice.finish_reason) == ("</tool_call>", "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == [COLOGNE_JSON]


def test_a_schema_applies_after_the_thought(agent):
    messages = say(f"<think>Not JSON.</think>{COLOGNE_JSON}")
    answer = agent.openai.chat.completions.parse(
        model=agent.model, messages=messages, response_format=Weather, extra_body=RECITE
    )
    assert (answer.choices[0].message.reasoning, answer.choices[0].message.parsed) == ("Not JSON.", COLOGNE)


def test_the_schemas_that_pydantic_writes_are_enforced(agent):
    class Record(pydantic.BaseModel):
        tags: set[int]
        sizes: dict[Literal["s", "m"], int]
        path: Path
        data: bytes
        key: pydantic.UUID4

    def write(text):
        form = {"type": "json_schema", "json_schema": {"name": "record", "schema": Record.model_json_schema()}}
        return chat(agent, say(text), RECITE, response_format=form, max_tokens=150).choices[0].message.content

    key = "12345678-1234-4234-8234-123456789abc"
    good = json.dumps({"tags": [1, 2], "sizes": {"s": 1}, "path": "a/b", "data": "x", "key": key})
    assert write(good) == good
    assert '"xl"' not in write(good.replace('"s"', '"xl"'))
    assert "-1234-1234-" not in write(good.replace("-4234-", "-1234-"))


@pytest.mark.parametrize("constraint", [{"choices": list(map(str, range(2001)))}, {"gbnf": "root ::= [0-9]{1,4}"}])
def test_other_constraints(agent, constraint):
    assert chat(agent, say("2000 or so"), RECITE | constraint).choices[0].message.content == "2000"


def test_any_history_reaches_the_template(puppet):
    cut_off = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "b'}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "mood": "calm"},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [cut_off], "annotations": [], "refusal": None},
        {"role": "critic", "content": "Again."},
    ]
    chat(puppet, messages, reasoning_effort="low")
    prompt = puppet.engine.next().request.inputs.prompt
    start = "<s>effort: low\nsystem: Be brief.\nuser (calm): one\ntwo\nassistant: <think>Hm.</think><tool_call>"
    assert prompt.startswith(start) and prompt.endswith("</tool_call>\ncritic: Again.\nassistant: ")
    assert '\\"a\\": \\"b' in prompt


def test_fields_that_cannot_change_an_answer_change_nothing(puppet):
    chat(puppet, say("a"), stream=True).response.read()
    labels = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s", "service_tier": "flex"}
    chat(
        puppet, say("a"), store=True, stream=True, stream_options={"include_obfuscation": False}, **labels
    ).response.read()
    plain, labelled = (puppet.engine.next().request for _ in range(2))
    assert (plain.inputs, plain.config, plain.output) == (labelled.inputs, labelled.config, labelled.output)


def test_the_fields_of_other_servers_are_honoured(agent):
    def run(extra, **options):
        return chat(agent, say("ab"), RECITE | extra, **options)

    [b] = agent.openai.post(f"{agent.root}/tokenize", body={"prompt": "b"}, cast_to=object)["tokens"]
    assert run({"stop_token_ids": [b]}).usage.completion_tokens == 2
    assert run({}).usage.completion_tokens == 3
    assert run({"min_tokens": 6}).usage.completion_tokens == 7
    assert run({}, max_tokens=1, max_completion_tokens=1).choices[0].message.content == "a"
    assert [choice.message.content for choice in run({}, n=2).choices] == ["ab", "ab"]
    sampled = [chat(agent, say("a"), {"top_k": k}, seed=1, max_tokens=8).choices[0].message.content for k in (-1, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_the_samplers_of_llama_cpp_reach_the_engine(puppet):
    dry = {"dry_multiplier": 0.5, "dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 64}
    numbers = dry | {"xtc_probability": 0.5, "xtc_threshold": 0.25}
    chat(puppet, say("a"), numbers | {"dry_sequence_breakers": ["\n", "*"]})
    config = puppet.engine.next().request.config
    assert {name: getattr(config, name) for name in numbers} == numbers
    assert config.dry_sequence_breakers.values == ["\n", "*"]


def test_usage_in_every_chunk(agent):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(chat(agent, say("abc"), RECITE, stream=True, stream_options=options))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-1] == 4
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {chat(agent, say("abc"), RECITE).usage.prompt_tokens}


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context(agent, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(agent, say("x" * CONTEXT), stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
