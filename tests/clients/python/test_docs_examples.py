"""The Python examples of the pages on the client and on inputs."""

import re
from pathlib import Path

import pytest

from tests.preprocess_service.helpers import SMOLLM, SMOLVLM, T5, WHISPER
from tests.preprocess_service.scripted_engine import scripted_front
from tests.support import services

DOCS = Path(__file__).parents[3] / "docs"


def examples(model):
    for page in ("client.md", "inputs.md", "speech.md"):
        for section in (DOCS / page).read_text().split("\n## "):
            named = re.search(r"^Model: `(.*)`", section, re.MULTILINE)
            if (named[1] if named else SMOLLM) == model:
                yield from re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run_examples(model, address, capsys):
    blocks = list(examples(model))
    assert blocks
    for block in blocks:
        exec(re.sub(r'Client\((?:"127.0.0.1:50051")?\)', f"Client({str(address)!r})", block), {})
        assert capsys.readouterr().out.strip(), block


@pytest.fixture
def smollm():
    with scripted_front(SMOLLM, hidden_size=576) as front:
        yield front


@pytest.mark.parametrize(
    ("model", "fixture"), [(SMOLLM, "smollm"), (T5, "t5"), (SMOLVLM, "vision"), (WHISPER, "speech")]
)
def test_the_examples_are_accepted(request, capsys, model, fixture):
    front = request.getfixturevalue(fixture)
    front.engine.script = lambda submission: submission.finish({"text_bytes": b"ok", "logprobs": [{}]})
    run_examples(model, front, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, T5, SMOLVLM, WHISPER])
def test_the_examples_run_on_their_models(capsys, model):
    with services.serve(model, eager=True, cache_tokens=4096) as server:
        run_examples(model, server, capsys)
