import json
import random
import re

import pytest

from preprocess_service.answers.conventions import choose_conventions
from tandem.errors import StartupError
from tests.preprocess_service.answers.planning import Parsed, each_byte, parse, plan, stream
from tests.support.formats import ARGUMENTS, CALLS, CLOCK, MARKS, WEATHER, WRITTEN, calls_in, tokenizer_with

TOKENIZER, PLAIN = tokenizer_with()
HERMES = '<tool_call>\n{"name": "clock", "arguments": {"a": "é"}}\n</tool_call>'
CALLED = [("clock", '{"a": "é"}')]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def however_cut(name, written, vocabulary=PLAIN, tools=(WEATHER, CLOCK), **options):
    """What is found in the whole, in each pair of parts, and byte by byte, which must all be the same."""
    data = written.encode()
    cuts = [[data], each_byte(data), *([data[:at], data[at:]] for at in range(len(data) + 1))]
    whole, *others = (parse(plan(vocabulary, name, tools, **options)[1], pieces) for pieces in cuts)
    assert all(other == whole for other in others)
    return whole


def xml(**parameters):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize("name", WRITTEN)
def test_each_format_after_a_thought(name):
    thought = ANALYSIS if name == "harmony" else "<think>\nHm.\n</think>\n\n"
    vocabulary = tokenizer_with(MARKS[name])[1]
    assert however_cut(name, thought + WRITTEN[name], vocabulary, tool_call_fragments=True) == (
        "",
        "Hm.",
        calls_in(name),
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_come_as_they_are_written(name):
    data = WRITTEN[name].encode()
    parser = plan(PLAIN, name, [WEATHER, CLOCK], tool_call_fragments=True)[1]
    early = stream(parser, each_byte(data))[: data.index(b"rich") + 4]
    fragments = [fragment for chunk in early for fragment in chunk.outputs[0].tool_call_fragments]
    assert fragments[0].name == "weather"
    assert "".join(fragment.arguments for fragment in fragments) == '{"city": "Zürich'


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_is_cut_off_is_text_or_else_fragments(name):
    written = WRITTEN[name].partition("days")[0]
    found = however_cut(name, written)
    assert (found.text, found.calls) == (written.removeprefix("<|channel|>commentary "), [])
    assert however_cut(name, written, tool_call_fragments=True) == Parsed()


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("hermes", f"Let me see.\n{HERMES}\n{HERMES}\n", Parsed("Let me see.", calls=CALLED * 2)),
        ("hermes", HERMES.removesuffix("_call>"), Parsed(calls=CALLED)),
        ("hermes", HERMES.replace("é", "</tool_call>"), Parsed(calls=[("clock", '{"a": "</tool_call>"}')])),
        ("hermes", HERMES.replace("é", r"\ud83d\udd25\u00e9"), Parsed(calls=[("clock", '{"a": "🔥é"}')])),
        (
            "hermes",
            r'<tool_call>{"arguments":"{\"a\":\"é\"}","name":"clock"}</tool_call> ok',
            Parsed("ok", calls=CALLED),
        ),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', Parsed(calls=CALLS[1:])),
        ("hermes", f"<think>Maybe {HERMES}</think>No.", Parsed("No.", f"Maybe {HERMES}")),
        ("hermes", "\n<think> Never closed ", Parsed(reasoning="Never closed")),
        ("qwen-xml", xml(city="3", exact="True"), Parsed(calls=[("weather", '{"city": "3", "exact": true}')])),
        ("qwen-xml", xml(city=" a\n\n<b>\n"), Parsed(calls=[("weather", r'{"city": " a\n\n<b>\n"}')])),
        ("qwen-xml", xml(days="a few", new="[1]"), Parsed(calls=[("weather", '{"days": "a few", "new": [1]}')])),
        ("llama3", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', Parsed(calls=CALLS[1:])),
        ("llama3", "; ".join([WRITTEN["llama3"]] * 2), Parsed(calls=CALLS[:1] * 2)),
        ("mistral", "Sure. " + WRITTEN["mistral-list"], Parsed("Sure.", calls=CALLS)),
        ("gemma", "<|tool_call>call:clock{a:{b:None}}<tool_call|>", Parsed(calls=[("clock", '{"a": {"b": null}}')])),
        ("lfm2", r"<|tool_call_start|>[clock(a='\xe9',)]<|tool_call_end|>Wait.", Parsed("Wait.", calls=CALLED)),
        ("lfm2", '<|tool_call_start|>\n{"name": "clock", "arguments": {}}\n<|tool_call_end|>', Parsed(calls=CALLS[1:])),
        ("harmony", f"{ANALYSIS}{FINAL}Yes.<|return|>", Parsed("Yes.", "Hm.")),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", Parsed(calls=CALLS[1:])),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{WRITTEN['harmony']}",
            Parsed("Wait.", "Hm.", [("weather", ARGUMENTS)]),
        ),
    ],
)
def test_what_models_also_write(name, written, expected):
    assert however_cut(name, written, tool_call_fragments=True) == expected


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hermes", " a <tool b <think> \n"),
        ("hermes", "a <tool_call>nonsense</tool_call> x"),
        ("hermes", HERMES.replace("clock", "other")),
        ("hermes", HERMES.replace('"é"', "NaN")),
        ("hermes", HERMES.replace("é", r"\ud83d")),
        ("hermes", HERMES.replace('"é"', "[" * 110 + "]" * 110)),
        ("llama3", '{"name": "clock", "age": 3}'),
        ("llama3", "As in " + WRITTEN["llama3"]),
        ("lfm2", "<|tool_call_start|>[clock(a=open('file'))]<|tool_call_end|>"),
    ],
)
def test_what_is_no_call_stays_text(name, written):
    assert however_cut(name, written) == Parsed(written)


@pytest.mark.parametrize(
    ("reasoning", "prompt", "written", "expected"),
    [
        ("think", "assistant\n<think>\n", "Hm.\n</think>\n\nYes.", ("Yes.", "Hm.")),
        ("think", "assistant\n<think>\n\n</think>\n\n", "<think>Yes.", ("<think>Yes.", "")),
        ("think", "user: <think>\nassistant:", "Yes.", ("Yes.", "")),
        ("mistral", "[/INST]", "[THINK]Hm.[/THINK]Yes.", ("Yes.", "Hm.")),
        ("gemma", "model\n", "<|channel>thought\nHm.\n<channel|>Yes.", ("Yes.", "Hm.")),
        ("none", "<think>", "<think>Hm.</think>", ("<think>Hm.</think>", "")),
    ],
)
def test_thoughts(reasoning, prompt, written, expected):
    assert however_cut("auto", written, tools=(), reasoning=reasoning, prompt=TOKENIZER.encode(prompt))[:2] == expected


def test_a_thought_that_is_not_asked_for_stays_text_and_makes_no_call():
    thought = f"<think>\nMaybe {HERMES}\n</think>"
    assert however_cut("hermes", f"{thought}\n\n{HERMES}", separate_reasoning=False) == Parsed(thought, calls=CALLED)


def test_special_marks_that_are_out_of_place_stay_hidden_unless_asked_for():
    vocabulary = tokenizer_with(MARKS["hermes"])[1]
    assert however_cut("hermes", "a</tool_call>b", vocabulary).text == "ab"
    assert however_cut("hermes", "a</tool_call>b", vocabulary, keep_special_tokens=True).text == "a</tool_call>b"


@pytest.mark.parametrize("name", WRITTEN)
def test_fuzz(name):
    rng = random.Random(name)
    parts = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", f"<think>Hm.</think>{ANALYSIS}" + WRITTEN[name], re.DOTALL)
    own = parts[parts.index("assistant") + 1 :]
    called = 0
    for _ in range(150):
        words = list(own)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(words))
            words[at : at + rng.randrange(3)] = rng.choices([*parts, "\\", "\\u", "'", "1e999"], k=rng.randrange(3))
        data, wants_fragments = "".join(words).encode(), rng.random() < 0.5
        ends = sorted(rng.choices(range(len(data)), k=rng.randrange(40)))
        pieces = [data[start:end] for start, end in zip([0, *ends], [*ends, len(data)], strict=True)]
        whole, cut = (
            parse(plan(PLAIN, name, [WEATHER, CLOCK], tool_call_fragments=wants_fragments)[1], each)
            for each in ([data], pieces)
        )
        assert cut == whole, data
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole.calls), data
        if not (whole.calls or wants_fragments or name == "harmony" or data.startswith(b"<think>")):
            assert whole.text.encode() == data
        called += bool(whole.calls)
    assert 30 < called < 150


@pytest.mark.parametrize(
    ("template", "name", "opening"),
    [
        ("<|im_start|>", "hermes", "<think>"),
        ("<tool_call> </think>", "hermes", "<think>"),
        ("<tool_call>\\n<function= <parameter=", "qwen-xml", "<think>"),
        ("<|start_header_id|>ipython", "llama3", "<think>"),
        ("[TOOL_CALLS] [ARGS] [THINK]", "mistral", "[THINK]"),
        ("[TOOL_CALLS][", "mistral-list", "<think>"),
        ("<|tool_call>call: <|channel>thought", "gemma", "<|channel>thought"),
        ("<start_function_call>", "function-gemma", "<think>"),
        ("<|channel|>final<|message|>", "harmony", "<|channel|>analysis<|message|>"),
        ("<|im_start|> List of tools: [", "lfm2", "<think>"),
    ],
)
def test_the_template_chooses(template, name, opening):
    conventions = choose_conventions(template, PLAIN)
    assert conventions.calls is choose_conventions("<tool_call>", PLAIN, name).calls
    assert conventions.thought.opening == opening


def test_half_of_harmony_is_refused():
    with pytest.raises(StartupError, match="both or neither"):
        choose_conventions("", PLAIN, "harmony", "think")
