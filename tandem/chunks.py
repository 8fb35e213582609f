"""Merges the chunks of an answer: for a reader that lags, for a call that is not streamed, and in the client."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tandem.v1.outputs_pb2 import GenerateResponse, Output


@dataclass(slots=True)
class _GrowingOutput:
    """Its text grows outside the message, because protobuf keeps every value that a field has had."""

    message: Output
    text_bytes: bytearray = field(default_factory=bytearray)
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


class ChunkMerger:
    """Appends chunks to `whole`, by output. Lists and texts are joined; of any other field, the last value holds."""

    def __init__(self, whole: GenerateResponse) -> None:
        self._whole = whole
        self._outputs = {
            output.index: _GrowingOutput(output, bytearray(output.text_bytes), [output.text], [output.reasoning])
            for output in whole.outputs
        }

    def add(self, chunk: GenerateResponse) -> None:
        """Takes the outputs out of the chunk."""
        for new in chunk.outputs:
            output = self._outputs.get(new.index)
            if output is None:
                output = self._outputs[new.index] = _GrowingOutput(self._whole.outputs.add())
            output.message.MergeFrom(new)
            output.text_bytes += new.text_bytes
            if new.text:
                output.texts.append(new.text)
            if new.reasoning:
                output.thoughts.append(new.reasoning)
        chunk.ClearField("outputs")
        self._whole.MergeFrom(chunk)

    def finish(self) -> GenerateResponse:
        """The texts of `whole` are not right until this is called."""
        for output in self._outputs.values():
            output.message.text_bytes = bytes(output.text_bytes)
            output.message.text = "".join(output.texts)
            output.message.reasoning = "".join(output.thoughts)
        return self._whole


def merge_chunks(chunks: Iterable[GenerateResponse]) -> GenerateResponse:
    """The answer that a unary call would have given. The chunks are left as they are."""
    merger = ChunkMerger(GenerateResponse())
    for chunk in chunks:
        copy = GenerateResponse()
        copy.CopyFrom(chunk)
        merger.add(copy)
    whole = merger.finish()
    whole.outputs.sort(key=lambda output: output.index)
    return whole
