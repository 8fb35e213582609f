import json
import re

import pytest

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
        ({"choices": ['say "the fox"', "🔥", "a|b"]}, {'say "the fox"', "🔥", "a|b"}.__contains__),
    ],
    ids=["json_schema", "regex", "grammar", "choices"],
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
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "config.constraint.json_schema: "),
        ({"json_schema": '{"$ref": "other.json"}'}, "config.constraint.json_schema: "),
        ({"regex": "a" * 300_000}, "config.constraint.regex: got 300000 bytes; the limit is 262144"),
    ],
)
def test_a_faulty_constraint_is_refused(llama, constraint, message):
    assert llama.refusal(PROMPT, **constraint).startswith(message)
