"""A schema costs no product of a definition's size and the number of its uses."""

import json

from tandem.json_schemas import enforceable, resolved

REFERENCE = {"$ref": "#/$defs/a"}


def test_names_are_rewritten_only_while_their_patterns_are_few():
    uses = [{"propertyNames": REFERENCE}] * 500
    rewritten = enforceable({"$defs": {"a": {"enum": ["a" * 25_000, "b" * 25_000]}}, "anyOf": uses})
    assert list(rewritten["anyOf"][0]["patternProperties"]) == [f"^({'a' * 25_000}|{'b' * 25_000})$"]
    assert rewritten["anyOf"][-1] == uses[-1]
    assert len(json.dumps(rewritten)) < 2**21


def test_a_definition_of_very_many_keywords_is_not_copied():
    assert resolved(REFERENCE, {"$defs": {"a": {"type": "string"}}}) == {"type": "string"}
    assert resolved(REFERENCE, {"$defs": {"a": dict.fromkeys(map(str, range(1000)))}}) == REFERENCE
