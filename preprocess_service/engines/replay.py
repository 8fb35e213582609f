"""Lets a stream go on from another engine: drops from the new run what the caller has, checking that it is the same."""

import grpc

from tandem.chunks import merge_chunks
from tandem.errors import RequestError
from tandem.v1.outputs_pb2 import FINISH_REASON_UNSPECIFIED, GenerateResponse, Output


class Replay:
    def __init__(self, sent: bytes) -> None:
        """`sent` is the responses so far, serialized end to end, which parse as one."""
        whole = merge_chunks([GenerateResponse.FromString(sent)])
        self._prompt_logprobs = len(whole.prompt_logprobs)
        self._sent = {output.index: _SentOutput(output) for output in whole.outputs}

    def trim(self, response: GenerateResponse, last: bool) -> bool:
        """Leaves in the response only what is new, and returns whether anything is. Raises if the runs differ."""
        repeated = min(self._prompt_logprobs, len(response.prompt_logprobs))
        del response.prompt_logprobs[:repeated]
        self._prompt_logprobs -= repeated
        for at in reversed(range(len(response.outputs))):
            output = response.outputs[at]
            if output.index in self._sent and not self._sent[output.index].trim(output):
                del response.outputs[at]
        if last and not all(sent.is_repeated for sent in self._sent.values()):
            raise _diverged()
        return last or bool(response.outputs or response.prompt_logprobs)


class _SentOutput:
    """What the caller has of one output, and the new run has yet to repeat."""

    def __init__(self, output: Output) -> None:
        self._tokens, self._text = list(output.token_ids), bytearray(output.text_bytes)
        self._logprobs, self._segments = len(output.logprobs), len(output.segments)
        self._has_language, self._finish_reason = bool(output.language), output.finish_reason

    @property
    def is_repeated(self) -> bool:
        return not self._tokens and not self._text

    def trim(self, output: Output) -> bool:
        """Leaves in a chunk of the new run only what is new, and returns whether anything is."""
        self._drop_repeated(output)
        if output.finish_reason and not self.is_repeated:
            raise _diverged()
        has_content = any((output.token_ids, output.text_bytes, output.logprobs, output.segments, output.language))
        # They come with the last message alone, which may follow the output's end.
        has_internals = bool(output.hidden_states or output.attentions)
        if not self._finish_reason:
            return has_content or has_internals or bool(output.finish_reason)
        # The caller has seen this output end.
        if has_content or output.finish_reason not in (FINISH_REASON_UNSPECIFIED, self._finish_reason):
            raise _diverged()
        output.finish_reason = FINISH_REASON_UNSPECIFIED
        return has_internals

    def _drop_repeated(self, output: Output) -> None:
        tokens = min(len(output.token_ids), len(self._tokens))
        length = min(len(output.text_bytes), len(self._text))
        if output.token_ids[:tokens] != self._tokens[:tokens] or output.text_bytes[:length] != self._text[:length]:
            raise _diverged()
        del output.token_ids[:tokens], self._tokens[:tokens]
        output.text_bytes = output.text_bytes[length:]
        del self._text[:length]

        logprobs = min(len(output.logprobs), self._logprobs)
        del output.logprobs[:logprobs]
        self._logprobs -= logprobs
        segments = min(len(output.segments), self._segments)
        del output.segments[:segments]
        self._segments -= segments
        if self._has_language:
            output.language = ""


def _diverged() -> RequestError:
    return RequestError(
        grpc.StatusCode.UNAVAILABLE, "The request's engine was lost, and another did not repeat what had been sent"
    )
