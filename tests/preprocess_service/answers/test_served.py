"""Thoughts and calls through both services. A plugin dictates the model's text, as far as the grammar lets it."""

import json
import shutil
import subprocess

import pytest

from tandem_client import Client, TandemError
from tests.support import services
from tests.support.engines import start_engine
from tests.support.formats import CALLS, CLOCK, MARKS, WEATHER, WRITTEN, tokenizer_with

QUESTION = [{"role": "user", "content": "Well?"}]
_HISTORY = "{% for m in messages %}{{ m.content }}{% endfor %}{{ (tools or []) | length }}"
# As Qwen3.5's, which opens the thought itself.
THINKING = (
    "{# <tool_call> #}" + _HISTORY + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}"
    "{% elif enable_thinking %}{{ '<think>\\n' }}{% endif %}"
)
HARMONY = "{{ reasoning_effort }}" + _HISTORY + "<|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    model = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("marks") / "model")
    tokenizer_with([*MARKS["harmony"], "<think>", "</think>"], MARKS["hermes"])[0].save_pretrained(model)
    with start_engine(model, plugin=["tests.support.plugins"], eager=True, threads=1) as engine:
        yield model, engine.address


def start_front(engine, template, **flags):
    model, address = engine
    (file := model.parent / f"{len(template)}.jinja").write_text(template)
    return services.preprocess(model, engine=address, chat_template=file, **flags)


@pytest.fixture(scope="module")
def front(engine):
    with start_front(engine, THINKING) as front:
        yield front


@pytest.fixture(scope="module")
def thinker(front):
    with Client(front) as client:
        yield client


@pytest.fixture(scope="module")
def harmony(engine):
    with start_front(engine, HARMONY, tool_call_format="harmony") as front, Client(front) as client:
        yield client


def say(text, after=None, **options):
    plugin = {"name": "dictate", "arguments": {"text": text, "after": after}}
    return {"logits_processor": [plugin], "max_new_tokens": 220, "separate_reasoning": True} | options


def test_a_thought_streams_apart_and_is_counted(thinker):
    options = say("<think>\nHm é.\n</think>\n\nYes.")
    with thinker.stream(QUESTION, **options) as stream:
        chunks = list(stream)
    whole = thinker.chat(QUESTION, **options)
    assert (whole.reasoning, whole.text) == ("Hm é.", "Yes.")
    assert ("".join(chunk.reasoning for chunk in chunks), "".join(chunk.text for chunk in chunks)) == ("Hm é.", "Yes.")
    thought = whole.token_ids[: whole.usage.reasoning_tokens]
    assert thinker.detokenize(thought, keep_special_tokens=True) == "<think>\nHm é.\n</think>"
    assert chunks[-1].usage.reasoning_tokens == len(thought)


def test_a_caller_who_does_not_ask_sees_one_text_and_a_constraint_from_the_start(thinker):
    options = say("<think>Hm.</think>Yes.", separate_reasoning=False)
    result = thinker.chat(QUESTION, **options)
    assert (result.reasoning, result.text, result.usage.reasoning_tokens) == ("", "Hm.Yes.", 0)
    assert thinker.chat(QUESTION, regex="no", **options).text == "no"


def test_a_template_may_open_the_thought_also_in_stored_inputs(thinker):
    options = say("Hm.</think>\n\nYes.")
    stored = thinker.preprocess(QUESTION, reasoning_effort="high")
    for result in (thinker.chat(QUESTION, enable_thinking=True, **options), thinker.generate(stored, **options)):
        assert (result.reasoning, result.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}])
def test_a_budget_ends_the_thought_and_a_constraint_holds_the_answer(thinker, mode):
    options = say("<think>" + "x" * 50, max_reasoning_tokens=4, regex=" no", **mode)
    for output in thinker.chat(QUESTION, **options).outputs:
        assert (output.reasoning, output.text) == ("xxxx", " no")


def test_a_closed_thought_leaves_nothing_to_budget_or_wait_for(thinker):
    result = thinker.chat(QUESTION, reasoning_effort="none", **say("<think>Hm.", regex="no", max_reasoning_tokens=9))
    assert (result.reasoning, result.text) == ("", "no")


def test_calls_stream_in_fragments_after_a_thought_that_mentions_one(thinker):
    thought = 'Maybe <tool_call>{"name": "clock"}</tool_call>'
    options = say(f"<think>{thought}</think>{WRITTEN['hermes']}", tools=[WEATHER, CLOCK], tool_call_fragments=True)
    with thinker.stream(QUESTION, **options) as stream:
        fragments = [fragment for chunk in stream for fragment in chunk.tool_call_fragments]
        result = stream.result()
    assert (result.reasoning, result.text, result.finish_reason) == (thought, "", "tool_calls")
    assert [(call.name, call.arguments) for call in result.tool_calls] == CALLS
    for index, call in enumerate(result.tool_calls):
        own = [fragment for fragment in fragments if fragment.index == index]
        assert (own[0].id, "".join(fragment.arguments for fragment in own)) == (call.id, call.arguments)
    single = thinker.chat(QUESTION, parallel_tool_calls=False, **options)
    assert (single.reasoning, [call.name for call in single.tool_calls]) == (thought, ["weather"])


def test_a_strict_tool_takes_over_once_a_call_begins(thinker):
    tool = {"name": "dial", "strict": True, "parameters": {"properties": {"n": {"const": 7}}, "required": ["n"]}}
    tool["parameters"]["additionalProperties"] = False
    assert thinker.chat(QUESTION, **say("Free text.", tools=[tool])).text == "Free text."
    result = thinker.chat(QUESTION, **say('So: <tool_call>{"name": "other"}', {"</tool_call>": ""}, tools=[tool]))
    assert (result.text, [json.loads(call.arguments) for call in result.tool_calls]) == ("So:", [{"n": 7}])


def test_channels(harmony):
    options = say(f"{ANALYSIS}Hm.{FINAL}Yes.")
    result = harmony.chat(QUESTION, **options)
    assert (result.reasoning, result.text) == ("Hm.", "Yes.")
    assert harmony.chat(QUESTION, **options | {"separate_reasoning": False}).text == "analysisHm.assistantfinalYes."
    result = harmony.chat(QUESTION, regex="no", **options)
    assert (result.reasoning, result.text) == ("Hm.", "no")
    result = harmony.chat(QUESTION, tools=[CLOCK], tool_choice="required", **options)
    assert (result.reasoning, result.text, [call.name for call in result.tool_calls]) == ("Hm.", "", ["clock"])


def test_a_model_with_no_switch_is_kept_from_thinking(harmony):
    result = harmony.chat(QUESTION, reasoning_effort="none", **say(f"{ANALYSIS}Hm.", {"final<|message|>": "Yes."}))
    assert (result.reasoning, result.text) == ("", "Yes.")
    assert harmony.preprocess(QUESTION, reasoning_effort="high").prompt.startswith("high")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_reasoning_tokens": -1}, "config.max_reasoning_tokens: got -1"),
        ({"reasoning_effort": "very\nhigh"}, "prompt.chat.reasoning_effort: "),
        ({"tools": [{"name": "a b"}]}, r"prompt.chat.tools\[0\]: has the name 'a b'"),
        ({"tools": [CLOCK | {"strict": True}], "regex": "a"}, "config.constraint.regex: cannot be combined"),
        (
            {"tools": ['{"name": "f", "parameters": ' + '{"items": ' * 900 + "{}" + "}" * 901], "tool_choice": "f"},
            "prompt.chat",
        ),
    ],
)
def test_refusals(harmony, options, message):
    with pytest.raises(TandemError, match=message) as caught:
        harmony.chat(QUESTION, **options)
    assert caught.value.code.name == "INVALID_ARGUMENT"


def test_the_command_prints_the_thought_to_standard_error(front):
    plugin = json.dumps(say("<think>Hm.</think>Yes.")["logits_processor"])
    flags = ["--target", front, "--separate-reasoning", "--option", f"logits_processor={plugin}"]
    done = subprocess.run([*services.TANDEM, "generate", "Well?", *flags], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("Yes.\n", "Hm.\n")
