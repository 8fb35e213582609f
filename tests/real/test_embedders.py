"""Real embedders and a real reranker, against sentence-transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tandem_client import Client
from tests.support import services
from tests.support.sentence_models import embedder, reranker

pytestmark = pytest.mark.slow

PROSE = (Path(__file__).parents[2] / "benchmarks/features/prose.txt").read_text("utf-8")
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "  Ünïcödé, 北京 and an emoji 🙂\r\n",
    "[SEP] [PAD] <pad> </s> as plain words",
    "",
    PROSE[:700],
    PROSE * 3,
]
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(name):
    oracle = embedder(name)
    with services.serve(name, device="cpu") as address, Client(address) as client:
        result = client.embed(TEXTS, prompt="passage: ")
        query = client.embed(QUERY, prompt="query: ").vectors
    assert_allclose(result.vectors, oracle.encode(TEXTS, prompt="passage: "), atol=1e-5)
    assert result.usage.truncated_tokens > 0
    assert np.argmax(result.vectors @ query) == 0


def test_int8_stays_close():
    with services.serve(EMBEDDERS[0], device="cpu", precision="int8") as address, Client(address) as client:
        vectors = client.embed(TEXTS).vectors
    assert (vectors * embedder(EMBEDDERS[0]).encode(TEXTS)).sum(1).min() > 0.998


def test_reranking():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = reranker(name).rank(QUERY, TEXTS)
    with services.serve(name, device="cpu") as address, Client(address) as client:
        results, normalized = client.rerank(QUERY, TEXTS).results, client.rerank(QUERY, TEXTS, normalize=True).results
    assert [each.index for each in results] == [each["corpus_id"] for each in expected]
    logits = np.array([each["score"] for each in expected])
    assert_allclose([each.score for each in results], logits, atol=1e-4)
    assert_allclose([each.score for each in normalized], 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_the_examples_in_the_docs(capsys):
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text("utf-8")
    models = EMBEDDERS[0], "cross-encoder/ms-marco-MiniLM-L6-v2"
    with services.serve("HuggingFaceTB/SmolLM2-135M-Instruct", *models, device="cpu", cache_tokens=2048) as address:
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(block.replace("with Client(", f"with Client({str(address)!r}, "), {})
    similarities, best, shapes = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\[ *0\.[7-9]\d* +-?0\.0\d* *\] 0", similarities)
    assert best.startswith("1 ")
    assert shapes == "{30: (7, 576)} (9, 7, 7)"
