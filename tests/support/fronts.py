"""One pair of services, with every front on, for the tests of other languages, HTTP and the load tester."""

import re
from contextlib import contextmanager

import pytest

from tests.preprocess_service.fixtures import shared
from tests.support import services

__all__ = ["live", "shared"]

TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}assistant:"
)


def announced(service, path):
    return re.search(rf"https?://127\S+/{path}", service.log())[0]


@contextmanager
def _live(model, template):
    template.write_text(TOOL_TEMPLATE)
    with (
        services.engine(model, eager=True, threads=1, cache_tokens=8192) as engine,
        services.preprocess(model, engine=engine, chat_template=template, http_port=0, metrics_port=0) as front,
    ):
        front.engine, front.model = engine, str(model)
        front.url, front.metrics_url = announced(front, "v1"), announced(front, "metrics")
        yield front


@pytest.fixture(scope="session")
def live(shared, tiny, tmp_path_factory):
    return shared("live", lambda: _live(tiny("llama"), tmp_path_factory.mktemp("template") / "tools.jinja"))
