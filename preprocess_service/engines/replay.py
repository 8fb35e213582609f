"""Lets a stream go on from another engine: drops from the new run what the caller has, checking that it is the same."""

from dataclasses import dataclass, field

import grpc

from tandem.errors import RequestError
from tandem.v1.outputs_pb2 import GenerateResponse, Output


@dataclass
class _Owed:
    """What the new run has yet to repeat of one output."""

    tokens: list[int] = field(default_factory=list)
    text: bytearray = field(default_factory=bytearray)
    logprobs: int = 0
    segments: int = 0
    has_language: bool = False
    finish_reason: int = 0


class Replay:
    def __init__(self, sent: bytes) -> None:
        """`sent` is the responses so far, serialized end to end, which parse as one."""
        whole = GenerateResponse.FromString(sent)
        self._prompt_logprobs = len(whole.prompt_logprobs)
        self._owed: dict[int, _Owed] = {}
        for output in whole.outputs:
            owed = self._owed.setdefault(output.index, _Owed())
            owed.tokens += output.token_ids
            owed.text += output.text_bytes
            owed.logprobs += len(output.logprobs)
            owed.segments += len(output.segments)
            owed.has_language |= bool(output.language)
            owed.finish_reason = output.finish_reason or owed.finish_reason

    def trim(self, response: GenerateResponse, last: bool) -> bool:
        """Leaves in the response only what is new, and returns whether anything is. Raises if the runs differ."""
        repeated = min(self._prompt_logprobs, len(response.prompt_logprobs))
        del response.prompt_logprobs[:repeated]
        self._prompt_logprobs -= repeated
        for at in reversed(range(len(response.outputs))):
            output = response.outputs[at]
            if output.index in self._owed and not _trim_output(output, self._owed[output.index]):
                del response.outputs[at]
        if last and any(owed.tokens or owed.text for owed in self._owed.values()):
            raise _diverged()
        return last or bool(response.outputs or response.prompt_logprobs)


def _trim_output(output: Output, owed: _Owed) -> bool:
    tokens, text = list(output.token_ids), output.text_bytes
    same_tokens, same_text = min(len(tokens), len(owed.tokens)), min(len(text), len(owed.text))
    if tokens[:same_tokens] != owed.tokens[:same_tokens] or text[:same_text] != owed.text[:same_text]:
        raise _diverged()
    logprobs, segments = min(len(output.logprobs), owed.logprobs), min(len(output.segments), owed.segments)
    del output.token_ids[:same_tokens], output.logprobs[:logprobs], output.segments[:segments]
    del owed.tokens[:same_tokens], owed.text[:same_text]
    owed.logprobs -= logprobs
    owed.segments -= segments
    output.text_bytes = text[same_text:]
    if owed.has_language:
        output.language = ""
    if output.finish_reason and (owed.tokens or owed.text):
        raise _diverged()
    is_new = bool(output.token_ids or output.text_bytes or output.logprobs or output.segments or output.language)
    if owed.finish_reason:
        if is_new or output.finish_reason not in (0, owed.finish_reason):
            raise _diverged()
        return False
    return is_new or bool(output.finish_reason)


def _diverged() -> RequestError:
    return RequestError(
        grpc.StatusCode.UNAVAILABLE, "The request's engine was lost, and another did not repeat what had been sent"
    )
