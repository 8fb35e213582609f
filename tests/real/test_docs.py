"""The manual's examples run, and its pages are whole. tests/client runs the examples that need other models."""

import inspect
import re
from pathlib import Path

import pytest
import transformers

from tests.support import services

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    page for page in PAGES if "```python\n" in page.read_text() and page.name not in ("inputs.md", "speech.md")
]
EMBEDDER = re.compile(r'Client\(model="([\w-]+/[^"]*MiniLM[^"]*)"')


def blocks(page, kind="python"):
    return re.findall(f"```{kind}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    plugin, http_port = tmp_path_factory.mktemp("plugin") / "house_rules.py", services.free_port()
    plugin.write_text(*blocks(ROOT / "docs/plugins.md", "python plugin"))
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with services.serve(model, device="cpu", cache_tokens=8192, plugin=[plugin], http_port=http_port) as address:
        yield {"127.0.0.1:50051": str(address), "127.0.0.1:8000": f"127.0.0.1:{http_port}"}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(addresses, capsys, page):
    for block in (block for block in blocks(page) if not EMBEDDER.search(block)):
        code = block.replace("Client()", 'Client("127.0.0.1:50051")')
        for usual, actual in addresses.items():
            code = code.replace(usual, actual)
        exec(code, {"__name__": "__main__"})
        assert capsys.readouterr().out.strip(), block


@pytest.mark.slow
def test_the_examples_that_embed_and_rerank_run(capsys):
    page = ROOT / "docs/embeddings.md"
    with services.serve(*EMBEDDER.findall(page.read_text()), device="cpu", cache_tokens=2048) as address:
        for block in filter(EMBEDDER.search, blocks(page)):
            exec(block.replace("Client(", f'Client("{address}", '), {"__name__": "__main__"})
            assert capsys.readouterr().out.strip(), block


def test_every_argument_of_generate_has_its_place():
    names = {
        *transformers.GenerationConfig().to_dict(),
        *inspect.signature(transformers.GenerationMixin.generate).parameters,
    }
    mentioned = set(re.findall(r"`(\w+)`", (ROOT / "docs/generate.md").read_text()))
    assert names - mentioned == {"self", "kwargs", "_from_model_config", "transformers_version"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
