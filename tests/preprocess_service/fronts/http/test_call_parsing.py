import pytest

from preprocess_service.answers.tool_calls import CallParser
from tandem.v1.outputs_pb2 import GenerateResponse

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
ARGUMENTS = '{"a": "é"}'
NOT_CALLS = ["a <tool b \n", "<tool_call>nonsense</tool_call> x", CALL.replace('"f"', '"g"'), CALL[:30]]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("written", "text", "arguments"),
    [
        (f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [ARGUMENTS] * 2),
        (CALL.removesuffix("</tool_call>"), "", [ARGUMENTS]),
        (CALL.replace("é", "</tool_call>"), "", ['{"a": "</tool_call>"}']),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call> done', "done", ['{"a": 1}']),
        *((text, text, []) for text in NOT_CALLS),
    ],
)
def test_calls_are_found_however_the_text_is_split(written, text, arguments, size):
    parser = CallParser({"f"})
    chunks = [GenerateResponse(outputs=[{"text": written[at : at + size]}]) for at in range(0, len(written), size)]
    chunks[-1].outputs[0].finish_reason = "FINISH_REASON_EOS"
    for chunk in chunks:
        parser.parse(chunk)
    assert "".join(chunk.outputs[0].text for chunk in chunks) == text
    assert [call.arguments for chunk in chunks for call in chunk.outputs[0].tool_calls] == arguments
