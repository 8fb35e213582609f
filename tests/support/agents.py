"""A tiny model with a template for thoughts and tools, whose answers a test writes, and the official clients."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import torch

from tests.support import services, tiny
from tests.support.fronts import announced

CONTEXT = 4096
KEY = "alice"
ORIGIN = "https://chat.example"
TEMPLATE = (
    "{{ bos_token }}{% if reasoning_effort %}effort: {{ reasoning_effort }}\n{% endif %}"
    "{% for tool in tools or [] %}tool: {{ tool.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}"
    "{% if m.mood %} ({{ m.mood }}){% endif %}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
RECITE = {"logits_processors": ["recite"], "temperature": 0}
CALL = '<tool_call>\n{"name": "Weather", "arguments": {"city": "Köln", "unit": "C"}}\n</tool_call>'
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Weather(pydantic.BaseModel):
    city: Literal["Köln", "Oslo"]
    unit: Literal["C", "F"]


COLOGNE = Weather(city="Köln", unit="C")
COLOGNE_JSON = json.dumps(COLOGNE.model_dump(), ensure_ascii=False)


def say(text):
    """The messages that make the model write this, given RECITE."""
    return [{"role": "user", "content": f"«{text}»"}]


def save_agent(folder):
    tiny.save_shape("agent", ("llama", tiny.DECODER | {"max_position_embeddings": CONTEXT}, torch.float32), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@contextmanager
def serve_agent(folder, **settings):
    plugin = Path(__file__).with_name("reciting.py")
    with services.serve(folder, eager=True, threads=1, cache_tokens=32768, plugin=plugin, http_port=0, **settings) as s:
        yield with_clients(s, str(folder))


def with_clients(server, model):
    """Both clients check every answer and event against their own types."""
    server.model, server.url = model, announced(server, "v1")
    server.root = server.url.removesuffix("/v1")
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    server.openai = openai.OpenAI(base_url=server.url, **options)
    server.anthropic = anthropic.Anthropic(base_url=server.root, **options)
    return server


def call(server, path, body=None, *, key=KEY, method=None, **headers):
    """Gives the response whatever its status, with its `data` read, and parsed as `json` if it is that."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}) | headers
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = _DIRECT.open(urllib.request.Request(server.root + path, data, headers, method=method))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        response.data = response.read()
    response.json = json.loads(response.data) if response.headers.get_content_type() == "application/json" else None
    return response
