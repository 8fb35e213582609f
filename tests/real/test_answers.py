"""Every format's grammar and parser, on a real vocabulary and a real model's choices."""

import json

import pytest

from tandem.settings.formats import ToolCallFormat
from tandem_client import Client
from tests.real.test_docs import ROOT, blocks
from tests.support import services

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
PROPERTIES = {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
WEATHER = {
    "name": "weather",
    "parameters": {"properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False},
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "tools.jinja").write_text(TEMPLATE)
    with services.engine(MODEL, device="cpu", cache_tokens=2048) as engine:
        yield {"engine": engine, "chat_template": template}


@pytest.mark.parametrize("name", [name for name in ToolCallFormat if name != "auto"])
def test_a_forced_call(settings, name):
    with services.preprocess(MODEL, tool_call_format=name, **settings) as front, Client(front) as client:
        question = [{"role": "user", "content": "What is the weather in Oslo for 3 days?"}]
        result = client.chat(
            question, tools=[WEATHER], tool_choice="weather", separate_reasoning=True, max_reasoning_tokens=8
        )
    (call,) = result.tool_calls
    arguments = json.loads(call.arguments)
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    assert arguments["city"] in ("Oslo", "Lima")
    assert 1 <= arguments["days"] <= 7


def test_the_examples_of_the_docs(settings, capsys):
    page = ROOT / "docs/answers.md"
    with services.preprocess(MODEL, **settings) as front:
        for block in blocks(page) + blocks(page, "python tools"):
            exec(block.replace("Client()", f"Client({str(front)!r})"), {})
    assert "name='clock'" in capsys.readouterr().out
