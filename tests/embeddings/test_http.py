"""/v1/embeddings through OpenAI's client, and /v1/rerank."""

import json
import urllib.error
import urllib.request

import openai
import pytest
from numpy.testing import assert_array_equal

from preprocess_service.fronts.http.dialects.embeddings import EmbeddingBody, RerankBody
from tests.support.changed_bodies import changed, encoded
from tests.support.sentence_models import texts

TEXTS = texts(9)


def post(client, path, **body):
    request = urllib.request.Request(client.url.removesuffix("/v1") + path, encoded(body))
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]


@pytest.mark.parametrize("given", [TEXTS, TEXTS[0], [0, 5, 2], [[0, 5, 2], [0, 6, 7, 2]]], ids=len)
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_openais_client(embedding, given, options):
    """It asks for base64 by itself."""
    with openai.OpenAI(base_url=embedding.url, api_key="none") as client:
        answer = client.embeddings.create(model=str(embedding.folder), input=given, **options)
    expected = embedding.embed(given, dimensions=options.get("dimensions"))
    vectors = expected.vectors.reshape(-1, expected.vectors.shape[-1])
    assert_array_equal([each.embedding for each in answer.data], vectors)
    assert [each.index for each in answer.data] == list(range(len(vectors)))
    assert answer.model == str(embedding.folder)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == expected.usage.prompt_tokens
    assert answer.usage.truncated_tokens == expected.usage.truncated_tokens


def test_a_prompt_and_a_length(embedding):
    options = {"prompt_name": "query", "max_length": 9}
    _, answer = post(embedding, "/v1/embeddings", input=TEXTS[0], user="me", **options)
    assert_array_equal(answer["data"][0]["embedding"], embedding.embed(TEXTS[0], **options).vectors)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [5, "a"]}, "input"),
        ({"input": ["a", None]}, "input[1]"),
        ({"input": [[5], [True]]}, "input[1]"),
        ({"input": [[5], [5, 99999]]}, "input[1][1]"),
        ({"input": ["a"] * 5000}, "input"),
        ({"input": ["a"] * 1000}, "input"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ({"input": "a", "prompt_name": "query", "prompt": ""}, "prompt"),
        ({"input": "a", "temperature": 1}, "temperature"),
    ],
)
def test_a_bad_body_names_its_field(embedding, body, param):
    status, error = post(embedding, "/v1/embeddings", **body)
    assert (status, error["param"]) == (400, param)


def test_other_refusals(embedding):
    assert post(embedding, "/v1/embeddings", input="a " * 60, truncate=False)[1]["code"] == "context_length_exceeded"
    assert post(embedding, "/v1/embeddings", input="a", model="other")[0] == 404
    for path, body in {"/v1/completions": {"prompt": "a"}, "/v1/rerank": {"query": "a", "documents": ["a"]}}.items():
        status, error = post(embedding, path, **body)
        assert status == 400
        assert "only embeds" in error["message"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_coheres_form(reranking, path):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"query": "the dog", "documents": documents, "top_n": 4, "max_tokens_per_doc": 20}
    expected = reranking.rerank("the dog", TEXTS, top_n=4, max_document_tokens=20)
    status, answer = post(reranking, path, return_documents=True, **body)
    assert status == 200
    assert answer["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": each.text}}
        for each in expected.results
    ]
    assert answer["meta"]["tokens"]["input_tokens"] == expected.usage.prompt_tokens
    assert post(reranking, path, **body)[1]["results"][0].keys() == {"index", "relevance_score"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a", {"title": "a", "text": "a"}]}, "documents[1]"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"query": None}, "query"),
    ],
)
def test_a_bad_ranking_names_its_field(reranking, body, param):
    status, error = post(reranking, "/v1/rerank", **{"query": "a", "documents": ["a"]} | body)
    assert (status, error["param"]) == (400, param)


OPTIONS = {"max_length": 20, "truncate": True, "cache_salt": "a", "normalize": True}
EMBED = {"input": ["a", [5, 6]], "prompt": "", "dimensions": 7, "encoding_format": "float", "priority": 0}
RERANK = {"query": "a", "documents": ["a", {"text": "a"}], "top_n": 1, "return_documents": True}


@pytest.mark.parametrize(
    ("server", "path", "kind", "good"),
    [("embedding", "/v1/embeddings", EmbeddingBody, EMBED), ("reranking", "/v1/rerank", RerankBody, RERANK)],
)
def test_no_changed_body_breaks_the_server(request, server, path, kind, good):
    """Each gets an answer, or a refusal that names one of the body's own fields."""
    client, statuses = request.getfixturevalue(server), set()
    for seed in range(200):
        body = changed(good | OPTIONS, seed, kind.model_fields.keys() - {"model"})
        status, answer = post(client, path, **body)
        statuses.add(status)
        if status != 200:
            assert status == 400 and answer["param"].partition("[")[0] in kind.model_fields, (body, answer)
        elif kind is EmbeddingBody:
            openai.types.CreateEmbeddingResponse.model_validate(answer)
        else:
            assert answer["results"], body
    assert statuses == {200, 400}
    assert "Traceback" not in client.address.log()
