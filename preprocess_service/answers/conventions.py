"""Tells from a model's chat template how it marks its thoughts and writes its tool calls."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from preprocess_service.answers.formats import harmony
from preprocess_service.answers.formats.base import CallFormat
from preprocess_service.answers.formats.gemma import Gemma
from preprocess_service.answers.formats.json_calls import Hermes, Llama3, Mistral, MistralList
from preprocess_service.answers.formats.lfm2 import Lfm2
from preprocess_service.answers.formats.qwen_xml import QwenXml
from tandem.errors import StartupError
from tandem.settings.formats import ReasoningFormat, ToolCallFormat
from tandem.vocabulary import Vocabulary


class ThoughtMarks(NamedTuple):
    opening: str
    closing: str
    # What the model has learned to write after the closing.
    sequel: str = ""


_CALL_FORMATS: dict[ToolCallFormat, CallFormat] = {
    ToolCallFormat.HERMES: Hermes(),
    ToolCallFormat.QWEN_XML: QwenXml(),
    ToolCallFormat.LLAMA3: Llama3(),
    ToolCallFormat.MISTRAL: Mistral(),
    ToolCallFormat.MISTRAL_LIST: MistralList(),
    ToolCallFormat.GEMMA: Gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    ToolCallFormat.FUNCTION_GEMMA: Gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    ToolCallFormat.HARMONY: harmony.Harmony(),
    ToolCallFormat.LFM2: Lfm2(),
}
_THOUGHTS = {
    ReasoningFormat.HARMONY: ThoughtMarks(
        f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END, f"{harmony.START}assistant"
    ),
    ReasoningFormat.GEMMA: ThoughtMarks("<|channel>thought", "<channel|>"),
    ReasoningFormat.MISTRAL: ThoughtMarks("[THINK]", "[/THINK]"),
    ReasoningFormat.THINK: ThoughtMarks("<think>", "</think>"),
}
# The first format whose signs are all in the template is the model's.
_SIGNS = [
    (ToolCallFormat.HARMONY, (harmony.CHANNEL, harmony.MESSAGE)),
    (ToolCallFormat.QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (ToolCallFormat.HERMES, ("<tool_call>",)),
    (ToolCallFormat.GEMMA, ("<|tool_call>",)),
    (ToolCallFormat.FUNCTION_GEMMA, ("<start_function_call>",)),
    (ToolCallFormat.MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (ToolCallFormat.MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (ToolCallFormat.LFM2, ("<|tool_call_start|>",)),
    (ToolCallFormat.LFM2, ("List of tools: ", "<|im_start|>")),
    (ToolCallFormat.LLAMA3, ("<|start_header_id|>", "ipython")),
]


@dataclass(frozen=True)
class Conventions:
    calls: CallFormat
    thought: ThoughtMarks | None
    # False if the thought's marks are only the usual ones. Such a model is not invited to think under a constraint.
    is_known_to_think: bool = False

    @property
    def has_channels(self) -> bool:
        return isinstance(self.calls, harmony.Harmony)


def choose_conventions(
    template: str,
    vocabulary: Vocabulary,
    calls: ToolCallFormat = ToolCallFormat.AUTO,
    reasoning: ReasoningFormat = ReasoningFormat.AUTO,
) -> Conventions:
    if calls == ToolCallFormat.AUTO and reasoning == ReasoningFormat.HARMONY:
        calls = ToolCallFormat.HARMONY
    elif calls == ToolCallFormat.AUTO:
        found = (name for name, signs in _SIGNS if all(sign in template for sign in signs))
        calls = next(found, ToolCallFormat.HERMES)
    if calls == ToolCallFormat.HARMONY and reasoning == ReasoningFormat.AUTO:
        reasoning = ReasoningFormat.HARMONY
    if (calls == ToolCallFormat.HARMONY) != (reasoning == ReasoningFormat.HARMONY):
        raise StartupError(
            f"The tool call format {calls} does not go with the reasoning format {reasoning}: harmony is both or "
            "neither. Set --tool-call-format and --reasoning-format"
        )
    conventions = Conventions(_CALL_FORMATS[calls], None)
    if reasoning == ReasoningFormat.NONE:
        return conventions
    marks = _THOUGHTS.get(reasoning) or _thought_of(template, vocabulary)
    if marks is None:
        return replace(conventions, thought=_THOUGHTS[ReasoningFormat.THINK])
    if marks.closing + "\n\n" in template.replace("\\n", "\n"):
        marks = marks._replace(sequel=marks.sequel or "\n\n")
    return replace(conventions, thought=marks, is_known_to_think=True)


def _thought_of(template: str, vocabulary: Vocabulary) -> ThoughtMarks | None:
    kinds = [marks for name, marks in _THOUGHTS.items() if name != ReasoningFormat.HARMONY]
    named = (marks for marks in kinds if marks.opening in template or marks.closing in template)
    spelled = (marks for marks in kinds if marks.closing.encode() in vocabulary.pieces)
    return next(named, None) or next(spelled, None)
