import json
import re

import pytest

from tests.support.engines import joined

PROMPT = [40, 41, 42]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 12}, "pet": {"enum": ["dog", "日本"]}},
    "required": ["n", "pet"],
    "additionalProperties": False,
}
MODES = [
    {},
    {"do_sample": True, "num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 3, "do_sample": True, "seed": 1},
    {"prompt_lookup_num_tokens": 4},
    {"use_assistant": True, "assistant_confidence_threshold": 0.0},
    {"guidance_scale": 2.0, "remove_invalid_values": True},
]


def fits_schema(text):
    value = json.loads(text)
    return value.keys() == {"n", "pet"} and 3 <= value["n"] <= 12 and value["pet"] in ("dog", "日本")


@pytest.mark.parametrize(
    ("constraint", "accepts"),
    [
        ({"json_schema": SCHEMA}, fits_schema),
        ({"regex": r"[a-f]{3,6}-[0-9]{2}"}, re.compile(r"[a-f]{3,6}-[0-9]{2}").fullmatch),
        ({"grammar": 'start: "(" ("x" | "yy")~2..4 ")"'}, re.compile(r"\((x|yy){2,4}\)").fullmatch),
        ({"gbnf": 'root ::= "(" ("x" | "yy"){2,4} ")"'}, re.compile(r"\((x|yy){2,4}\)").fullmatch),
        ({"choices": ['say "the fox"', "🔥", "a|b"]}, {'say "the fox"', "🔥", "a|b"}.__contains__),
    ],
    ids=["json_schema", "regex", "grammar", "gbnf", "choices"],
)
def test_every_mode_obeys_the_constraint(llama, constraint, accepts):
    results = llama.all([(PROMPT, constraint | mode) for mode in MODES])
    assert [len(result.outputs) for result in results] == [mode.get("num_return_sequences", 1) for mode in MODES]
    for output in (output for result in results for output in result.outputs):
        assert output.finish_reason == "eos"
        assert accepts(output.text), output.text
    assert results[4].token_ids == results[5].token_ids == results[0].token_ids
    llama.assert_no_leak()


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 2}])
def test_a_constraint_is_generates_prefix_function(llama, oracle, mode):
    pieces = oracle.tokenizer.batch_decode([[token] for token in range(len(oracle.tokenizer))])
    words = [token for token, piece in enumerate(pieces) if re.fullmatch("[a-z ]+", piece)]
    options = {"max_new_tokens": 10, "eos_token_id": [7, 8], **mode}
    result = llama.generate(PROMPT, regex="[a-z ]*", **options)
    oracle.check(result, PROMPT, prefix_allowed_tokens_fn=lambda *_: [*words, 7, 8], **options)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "(a"}, "config.constraint.regex: "),
        ({"grammar": "start: missing"}, "config.constraint.grammar: "),
        ({"json_schema": '{"type": "array", "contains": {"const": 1}}'}, "config.constraint.json_schema: "),
        ({"json_schema": '{"items":' * 500 + "{}" + "}" * 500}, "config.constraint.json_schema: "),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "config.constraint.json_schema: "),
        ({"gbnf": "root ::= other"}, "config.constraint.gbnf: uses the rule 'other'"),
        ({"gbnf": 'start ::= "a"'}, "config.constraint.gbnf: has no rule named root"),
        ({"gbnf": 'root ::= "a'}, "config.constraint.gbnf: Unexpected end of input at line 1"),
        ({"gbnf": "root ::= " + "(" * 5000}, "config.constraint.gbnf: "),
        ({"max_reasoning_tokens": 5}, "config.max_reasoning_tokens: is set, but layout.thought"),
        ({"json_schema": '{"$ref": "other.json"}'}, "config.constraint.json_schema: "),
        ({"regex": "a" * 300_000}, "config.constraint.regex: got 300000 bytes; the limit is 262144"),
    ],
)
def test_a_faulty_constraint_is_refused(llama, constraint, message):
    assert llama.refusal(PROMPT, **constraint).startswith(message)


def dictated(text):
    return {"logits_processor": [{"name": "dictate", "arguments": {"text": text}}]}


@pytest.mark.parametrize(
    ("gbnf", "allowed", "forbidden"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "dogs", "dog"),
        (r'root ::= "\u00e9\x41\[" [\u0100-\u0101\-&] "\U0001F525"', "éA[ā🔥", "éA[Ă🔥"),
        ("root ::= [+--]{3}", "+,-", "+,."),
        ("root ::= [--/] [a-c-e] [^^-] [x-] [~~&&[/]{2}", ".-a-&[", ".da-&["),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        (
            '\ufeff# Sums.\r\nroot ::= start\r\n\r\nstart ::= "(" start ")" | Start\r\nStart ::= [0-9]\r\n',
            "((1))",
            "((1)",
        ),
        ('root ::= a-b | a_b\na-b ::= "x"\na_b ::= "y" | ', "y", "z"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(llama, gbnf, allowed, forbidden):
    results = llama.all(
        [(PROMPT, {"gbnf": gbnf, "max_new_tokens": 20, **dictated(text)}) for text in (allowed, forbidden)]
    )
    assert (results[0].text, results[0].finish_reason) == (allowed, "eos")
    assert results[1].text != forbidden


def test_a_long_chain_of_rules_does_not_overflow_the_stack(llama):
    links = range(5000)
    lark = "start: r0\n" + "".join(f"r{n}: (((r{n + 1})))\n" for n in links) + 'r5000: "a"'
    gbnf = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(15000)) + 'r15000 ::= "a"'
    references = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}]} for n in links} | {"5000": {"const": 1}}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": references})
    results = llama.all([(PROMPT, {"grammar": lark}), (PROMPT, {"gbnf": gbnf}), (PROMPT, {"json_schema": schema})])
    assert [result.text for result in results] == ["a", "a", "1"]


def test_thousands_of_choices(llama):
    choices = [f"item {number}" for number in range(5000)]
    assert llama.generate(PROMPT, choices=choices, **dictated("item 4321")).text == "item 4321"


def test_several_outputs_at_temperature_zero_are_the_greedy_one(llama):
    outputs = llama.generate(PROMPT, do_sample=True, temperature=0, num_return_sequences=2, max_new_tokens=5).outputs
    assert [output.token_ids for output in outputs] == [llama.generate(PROMPT, max_new_tokens=5).token_ids] * 2


def test_every_mode_closes_a_thought_and_then_obeys_the_constraint(llama):
    requests = [llama.request(PROMPT, regex="[a-f]{3}", max_reasoning_tokens=6, **mode) for mode in MODES]
    for request in requests:
        thought = request.layout.thought
        thought.opening, thought.closing, thought.sequel, thought.is_open = "<think>", "</think>", "\n\n", True
    results = [joined(chunks) for chunks in llama.chunks(requests)]
    for output in (output for result in results for output in result.outputs):
        assert re.fullmatch(r"(?s).*</think>\n\n[a-f]{3}", output.text)
        assert output.finish_reason == "eos"
    # The thought is the model's own.
    assert results[0].token_ids[:6] == llama.generate(PROMPT, min_new_tokens=6, max_new_tokens=6).token_ids
    assert results[4].token_ids == results[5].token_ids == results[0].token_ids


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"thought": {"opening": "a"}}, "layout.thought.closing: "),
        ({"triggers": [{"mark": "a" * 300}]}, "layout.triggers.mark: "),
        ({"triggers": [{"mark": "a"}] * 9}, "layout.triggers: "),
        ({"shown_token_ids": [-1]}, "layout.shown_token_ids: "),
        ({"calls": 'start: "a"'}, "layout.calls: "),
    ],
)
def test_a_faulty_layout_is_refused(llama, layout, message):
    request = llama.request(PROMPT)
    request.MergeFrom(type(request)(layout=layout))
    assert llama.chunks([request])[0].message.startswith(message)
