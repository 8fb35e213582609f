"""Plans and parses an answer in this process, where a test can choose every cut and every token."""

import json
from typing import NamedTuple

from preprocess_service.answers.conventions import choose_conventions
from preprocess_service.answers.planner import AnswerPlanner
from preprocess_service.answers.text import StreamDecoder
from preprocess_service.prompts.tool_choice import apply_tool_choice
from tandem.chunks import merge_chunks
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.outputs_pb2 import GenerateResponse


class Parsed(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: list = []  # noqa: RUF012


def plan(vocabulary, name, tools=(), *, choice=None, reasoning="auto", prompt=(), config=None, **output):
    """Gives the engine's request, and the parser."""
    conventions = choose_conventions("", vocabulary, name, reasoning)
    request = GenerateRequest(prompt={"chat": {"tools": map(json.dumps, tools)}}, tool_choice=choice, config=config)
    use = apply_tool_choice(request, conventions.calls, 10**7) if tools else None
    for_engine = EngineRequest(
        inputs={"decoder_only": {"prompt_token_ids": prompt}},
        config=request.config,
        output={"separate_reasoning": True} | output,
    )
    return for_engine, AnswerPlanner(conventions, vocabulary).plan(for_engine, request.prompt.chat, use)


def stream(parser, pieces):
    decoder, chunks = StreamDecoder(), [GenerateResponse(outputs=[{"text_bytes": piece}]) for piece in pieces]
    chunks[-1].outputs[0].finish_reason = "FINISH_REASON_EOS"
    for chunk in chunks:
        decoder.decode(chunk, last=chunk is chunks[-1])
        parser.parse(chunk, last=chunk is chunks[-1])
    return chunks


def parse(parser, pieces):
    """Checks on the way that any fragments add up to their calls."""
    output = merge_chunks(stream(parser, pieces)).outputs[0]
    joined = []
    for fragment in output.tool_call_fragments:
        if fragment.id:
            joined.append([fragment.id, fragment.name, ""])
        assert fragment.index == len(joined) - 1
        joined[-1][2] += fragment.arguments
    assert not joined or all([call.id, call.name, call.arguments] in joined for call in output.tool_calls)
    return Parsed(output.text, output.reasoning, [(call.name, call.arguments) for call in output.tool_calls])


def each_byte(data):
    return [*(data[at : at + 1] for at in range(len(data))), b""]
