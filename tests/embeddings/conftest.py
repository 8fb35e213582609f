import re
from contextlib import contextmanager

import pytest

from tandem_client import Client
from tests.support import sentence_models, services
from tests.support.engines import start_engine

PROMPTS = {"query": "query: ", "document": "the "}


@contextmanager
def _served(folder, **engine_settings):
    with (
        start_engine(folder, threads=1, **engine_settings) as engine,
        services.preprocess(folder, engine=engine.address, http_port=0, max_unread_megabytes=1) as front,
        Client(front) as client,
    ):
        client.engine, client.folder, client.address = engine, folder, front
        client.url = re.search(r"http://127\S+/v1", front.log())[0]
        yield client


@pytest.fixture(scope="session")
def served():
    """Gives a Client of both services, which also has their `engine`, `folder`, `address` and `url`."""
    return _served


@pytest.fixture(scope="package")
def embedding(tmp_path_factory):
    folder = sentence_models.save_encoder(tmp_path_factory.mktemp("embedder"), "bert")
    sentence_models.as_embedder(folder, dense=83, include_prompt=False, max_length=48, prompts=PROMPTS)
    with _served(folder, cache_tokens=1024, step_tokens=64) as client:
        yield client


@pytest.fixture(scope="package")
def reranking(tmp_path_factory):
    with _served(sentence_models.save_reranker(tmp_path_factory.mktemp("reranker"), "bert")) as client:
        yield client
