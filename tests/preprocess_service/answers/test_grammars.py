"""The planner's grammars, the engine's masks and the parser, against each other."""

import contextlib
import functools
import json
import random
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field

from engine_service.intake.layout import read_layout
from engine_service.options.options import Options
from engine_service.request.grammar import GrammarCompiler
from tandem.errors import FieldError
from tandem.options.codec import read_config
from tests.preprocess_service.answers.planning import parse, plan
from tests.preprocess_service.helpers import byte_fallback_tokenizer
from tests.support.formats import CLOCK, MARKS, WEATHER, WRITTEN, calls_in, tokenizer_with
from tests.support.tiny import EOS

REQUIRED = {"mode": "TOOL_MODE_REQUIRED"}
# Tokens that end a mark and begin what follows it.
STRADDLING = [">\n", ">x", '{"', "{x", ".c", ".x", "]c", "]x"]
CLOSINGS = {
    "hermes": "</tool_call>",
    "qwen-xml": "</tool_call>",
    "gemma": "<tool_call|>",
    "function-gemma": "<end_function_call>",
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Node(Strict):
    label: Literal["a", "b c"]
    child: "Node | None" = None


class Rich(Strict):
    text: str
    maybe: str | None
    unit: Literal["C", "F"] | None = None
    code: Annotated[str, Field(pattern="^[a-z]{2}$")]
    count: Annotated[int, Field(ge=1, le=9)] = 1
    flag: bool = False
    words: list[str]
    node: Node
    either: int | str = 0


class Awkward(Strict):
    unique: set[Literal[1, 2]]
    by_name: dict[Literal["a.b", "c"], bool]
    path: Path
    data: bytes
    key: UUID4
    spaced: bool = Field(alias="with space")


MODELS = {"rich": Rich, "awkward": Awkward, "node": Node}
TOOLS = [{"name": name, "parameters": model.model_json_schema(), "strict": True} for name, model in MODELS.items()]


@functools.cache
def setting(name, special):
    if special == "sentencepiece":
        tokenizer, vocabulary = tokenizer_with(MARKS[name], base=byte_fallback_tokenizer)
        return tokenizer, vocabulary, GrammarCompiler(vocabulary, tokenizer)
    marks = [*MARKS[name], "<think>", "</think>"] if special else []
    tokenizer, vocabulary = tokenizer_with(marks, STRADDLING)
    return tokenizer, vocabulary, GrammarCompiler(vocabulary, tokenizer)


class Writer:
    """Stands in for a model, under the masks that an engine would apply."""

    def __init__(self, name, special, tools, **options):
        self.tokenizer, vocabulary, compiler = setting(name, special)
        reasoning = "auto" if name == "harmony" else "think"
        request, self.parser = plan(vocabulary, name, tools, reasoning=reasoning, **options)
        chosen = Options(**read_config(request.config), eos_token_id=(EOS,))
        self.pieces, self.written, self.ended_at = vocabulary.pieces, [], []
        self.grammar = compiler.compile(chosen, read_layout(request.layout, chosen, len(self.pieces)), 2**18)

    def allowed(self):
        mask = self.grammar.forbidden(len(self.pieces))
        return list(range(len(self.pieces))) if mask is None else np.flatnonzero(~mask).tolist()

    def take(self, token):
        # As under beam search: what a branch does must not reach its parent.
        self.grammar.fork().advance(self.allowed()[-1])
        if self.grammar.ends_at(token):
            self.ended_at.append(len(self.written))
        self.grammar.advance(token)
        self.written.append(self.pieces[token])

    def write(self, text):
        rest = text.encode()
        while rest:
            fitting = [token for token in self.allowed() if rest.startswith(self.pieces[token])]
            assert fitting, f"{rest} is forbidden after {b''.join(self.written)}"
            self.take(max(fitting, key=lambda token: len(self.pieces[token])))
            rest = rest[len(self.written[-1]) :]
        return self

    def wander(self, rng, ends=()):
        """Takes random tokens, with a liking for those that end things, until the output may end."""
        ends = [mark.encode() for mark in ends]
        while EOS not in (allowed := self.allowed()):
            assert len(self.written) < 3000, b"".join(self.written)
            closers = [token for token in allowed if self.pieces[token] in (b'"', b"]", b"}", b")")]
            if len(allowed) > 150 and ends and rng.random() < 0.3 and self._may_write(ends[0]):
                self.write(ends[0].decode())
            else:
                self.take(rng.choice(closers if closers and rng.random() < 0.3 else allowed))
        return self

    def _may_write(self, mark):
        kept = self.grammar, self.written
        self.grammar, self.written = self.grammar.fork(), []
        try:
            return bool(self.write(mark.decode()))
        except AssertionError:
            return False
        finally:
            self.grammar, self.written = kept

    def parsed(self):
        assert EOS in self.allowed()
        return parse(self.parser, self.written)


def ends_of(name):
    return {"qwen-xml": ["\n</parameter>"], "gemma": ['<|"|>'], "function-gemma": ["<escape>"]}.get(name, [])


def thought_of(name):
    return "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" if name == "harmony" else "<think>Hm.</think>"


def opening_of(name):
    """The least that commits a model to a call."""
    openings = {"llama3": "{", "harmony": "<|channel|>commentary to=functions."}
    return openings.get(name, MARKS[name][0] + "\n" * (name in ("hermes", "qwen-xml")))


@pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])
@pytest.mark.parametrize("name", WRITTEN)
class TestEachFormat:
    @pytest.mark.parametrize("strict", [True, False])
    @pytest.mark.parametrize("choice", [REQUIRED, None])
    def test_the_grammar_allows_what_the_model_has_learned(self, name, special, choice, strict):
        # One strict tool brings in the grammar, which must then let the others' calls through.
        writer = Writer(name, special, [WEATHER | {"strict": strict}, CLOCK | {"strict": True}], choice=choice)
        written = WRITTEN[name]
        if name == "lfm2" and not (strict or choice):
            written = written.replace("True", "true")
        assert writer.write(thought_of(name) + written).parsed() == ("", "Hm.", calls_in(name))

    @pytest.mark.parametrize("choice", [REQUIRED, None])
    def test_whatever_the_grammar_allows_fits_the_schema(self, name, special, choice):
        rng, seen = random.Random(0), set()
        for _ in range(6):
            writer = Writer(name, special, TOOLS, choice=choice).write(thought_of(name))
            writer.write("" if choice else opening_of(name))
            found = writer.wander(rng, ends_of(name)).parsed()
            assert found.calls, b"".join(writer.written)
            assert not found.text
            for tool, arguments in found.calls:
                MODELS[tool].model_validate_json(arguments, strict=True)
                seen.add(tool)
        assert len(seen) > 1

    def test_a_single_call_ends_the_output(self, name, special):
        writer = Writer(name, special, [WEATHER, CLOCK], choice={"single_call": True})
        if closing := CLOSINGS.get(name):
            # Until then the model is free.
            assert writer.write(opening_of(name)).grammar.forbidden(len(writer.pieces)) is None
            writer.write(WRITTEN[name].removeprefix(opening_of(name)).partition(closing)[0] + closing)
        else:
            writer.write(opening_of(name)).wander(random.Random(1), ends_of(name))
        assert len(writer.parsed().calls) == 1
        assert writer.ended_at == [len(writer.written) - 1]

    def test_a_schema_for_the_answer_leaves_room_for_a_call(self, name, special):
        config = {"constraint": {"json_schema": '{"const": {"a": 1}}'}}
        header = "<|channel|>final<|message|>" * (name == "harmony")
        assert Writer(name, special, [CLOCK], config=config).write(header + '{"a": 1}').parsed().text == '{"a": 1}'
        writer = Writer(name, special, TOOLS[2:], config=config).write(opening_of(name) + '"n' * (name == "llama3"))
        assert writer.wander(random.Random(2), ends_of(name)).parsed().calls[0][0] == "node"


@pytest.mark.parametrize("name", ["hermes", "mistral-list", "gemma"])
def test_a_tokenizer_that_adds_a_space_can_spell_the_marks(name):
    config = {"max_reasoning_tokens": 3}
    writer = Writer(name, "sentencepiece", [WEATHER, CLOCK], choice=REQUIRED, config=config)
    assert writer.write("<think>Hm.</think>" + WRITTEN[name]).parsed() == ("", "Hm.", calls_in(name))


def test_free_text_and_a_call_in_a_thought_have_no_mask():
    writer = Writer("hermes", False, TOOLS).write("<think>Maybe <tool_call>")
    assert writer.grammar.forbidden(len(writer.pieces)) is None
    assert writer.write("?</think>No").grammar.forbidden(len(writer.pieces)) is None
    assert writer.parsed() == ("No", "Maybe <tool_call>?", [])


def test_a_token_cannot_carry_forbidden_text_past_a_mark():
    constrained = {"constraint": {"regex": "\n?ok"}}
    for writer in (
        Writer("hermes", False, TOOLS).write("<tool_call"),
        Writer("hermes", False, (), config=constrained).write("<think>Hm.</think"),
    ):
        allowed = {writer.pieces[token] for token in writer.allowed()}
        assert {b">", b">\n", b"x"} <= allowed
        assert b">x" not in allowed


@pytest.mark.parametrize("name", ["qwen-xml", "gemma", "lfm2"])
def test_a_small_request_cannot_ask_for_a_huge_grammar(name):
    properties = {f"key{index}": {"$ref": "#/$defs/long"} for index in range(3000)}
    parameters = {"properties": properties, "$defs": {"long": {"type": "integer", "description": "x" * 500_000}}}
    with pytest.raises(FieldError, match=r"prompt\.chat\.tools: need a grammar of more than"):
        Writer(name, True, [{"name": "f", "parameters": parameters}], choice=REQUIRED)


def test_a_strict_schema_that_cannot_be_enforced_names_the_tools():
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"not": {"const": 1}}}}}
    with pytest.raises(FieldError, match=r"prompt\.chat\.tools: .*not"):
        Writer("hermes", True, [tool])
    # A tool that is not strict is never compiled.
    written = json.dumps({"name": "f", "arguments": {"a": 1}})
    writer = Writer("hermes", True, [tool | {"strict": False}, *TOOLS])
    assert writer.write(f"<tool_call>\n{written}\n</tool_call>").parsed().calls == [("f", '{"a": 1}')]


def odd_value(rng, depth):
    keys = ["type", "properties", "required", "items", "anyOf", "enum", "const", "$ref", "$defs", "city", "tags"]
    keys += ["additionalProperties", "propertyNames", "format", "pattern"]
    leaves = [None, True, False, 1, "string", "object", "array", "null", "#", "#/$defs/city", "city", [], {}]
    kind = rng.random() if depth else 1
    if kind < 0.6:
        return {key: odd_value(rng, depth - 1) for key in rng.sample(keys, rng.randrange(1, 3))}
    return [odd_value(rng, depth - 1) for _ in range(rng.randrange(3))] if kind < 0.7 else rng.choice(leaves)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma", "lfm2"])
def test_odd_schemas_are_served_or_refused(name):
    rng, served = random.Random(name), 0
    for _ in range(300):
        parameters = {"properties": {key: odd_value(rng, 3) for key in ("city", "tags")}}
        parameters |= {rng.choice(["$defs", "required", "properties", "$ref", "title"]): odd_value(rng, 3)}
        tools = [{"name": "weather", "parameters": parameters}, CLOCK]
        assert parse(plan(setting(name, True)[1], name, tools)[1], [WRITTEN[name].encode()]).calls
        with contextlib.suppress(FieldError):
            served += bool(Writer(name, True, tools, choice=REQUIRED).allowed())
    assert 0 < served < 300
