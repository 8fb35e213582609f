"""Embed and Rerank, from the Python client through both services, against sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tandem_client import AsyncClient, TandemError
from tests.support.sentence_models import POSITIONS, as_embedder, embedder, reranker, save_encoder, texts

TEXTS = [*texts(90), "", "  the dog \n", "<pad> the", "unknown words"]


@pytest.fixture(scope="module")
def oracle(embedding):
    return embedder(embedding.folder)


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": "green Hills and "}, {"prompt": ""}])
def test_embeddings(embedding, oracle, options):
    result = embedding.embed(TEXTS, **options)
    assert result.vectors.dtype == np.float32
    assert_allclose(result.vectors, oracle.encode(TEXTS, **options), atol=1e-5)
    embedding.engine.assert_no_leak()


def test_a_large_answer_is_whole_and_in_order(embedding):
    assert_array_equal(embedding.embed(TEXTS[:3] * 100).vectors, np.tile(embedding.embed(TEXTS[:3]).vectors, (100, 1)))


def test_a_priority_changes_no_bit(embedding, reranking):
    assert_array_equal(embedding.embed(TEXTS, priority=-2).vectors, embedding.embed(TEXTS).vectors)
    assert reranking.rerank("dog", TEXTS, priority=2).results == reranking.rerank("dog", TEXTS).results


def test_usage_says_how_much_was_cut(embedding):
    usage = embedding.embed(["dog " * 100, "the dog"]).usage
    assert (usage.prompt_tokens, usage.truncated_tokens) == (48 + 4, 102 - 48)


def test_max_length_may_reach_the_models_positions(embedding):
    oracle, text = embedder(embedding.folder), " ".join(TEXTS)
    oracle.max_seq_length = POSITIONS
    assert_allclose(embedding.embed(text, max_length=POSITIONS).vectors, oracle.encode(text), atol=1e-5)


def test_an_embedding_is_the_same_bits_in_any_company(embedding):
    together = embedding.embed(TEXTS).vectors
    assert_array_equal(embedding.embed(TEXTS[::-1]).vectors[::-1], together)
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal([each.vectors for each in pool.map(embedding.embed, TEXTS)], together)


def test_token_ids_run_as_they_are(embedding, oracle):
    ids = oracle.tokenizer("the lazy dog").input_ids
    assert_array_equal(embedding.embed(ids).vectors, embedding.embed("the lazy dog").vectors)
    assert_array_equal(*embedding.embed([np.array(ids), "the lazy dog"]).vectors)


def test_fewer_dimensions_keep_unit_length(embedding, oracle):
    expected = oracle.encode(TEXTS[:4], truncate_dim=9, normalize_embeddings=True)
    assert_allclose(embedding.embed(TEXTS[:4], dimensions=9).vectors, expected, atol=1e-5)


@pytest.mark.slow
def test_an_input_that_an_engine_refuses_has_the_callers_index(tmp_path, served):
    with served(save_encoder(tmp_path, "bert"), cache_tokens=128, step_tokens=64) as client:
        with pytest.raises(TandemError, match=r": inputs\[40\]: got 298 tokens, which could never fit") as caught:
            client.embed(["dog " * 20] * 40 + ["dog " * 296])
        assert caught.value.field == "inputs[40]"
        client.engine.assert_no_leak()


@pytest.mark.slow
def test_a_checkpoint_that_cuts_its_vectors_and_does_not_normalize(tmp_path, served):
    oracle = embedder(as_embedder(save_encoder(tmp_path, "roberta"), normalize=False, truncate_dim=20))
    with served(tmp_path) as client:
        assert_allclose(client.embed(TEXTS).vectors, oracle.encode(TEXTS), atol=1e-5)
        assert_allclose(client.embed(TEXTS, dimensions=30).vectors, oracle.encode(TEXTS, truncate_dim=30), atol=1e-5)
        unit = oracle.encode(TEXTS, normalize_embeddings=True)
        assert_allclose(client.embed(TEXTS, normalize=True).vectors, unit, atol=1e-5)
        assert client.info().embedding_size == 20


def test_info(embedding, reranking):
    assert (embedding.info().task, embedding.info().embedding_size) == ("embed", 83)
    assert (reranking.info().task, reranking.info().embedding_size) == ("rerank", 0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "inputs: got 0 inputs; must be 1 to 4096"),
        (["a"] * 4097, {}, "inputs: got 4097"),
        (["a"] * 4000, {}, "inputs: .* an answer may take 1048576"),
        (["a", "dog " * 47], {"truncate": False}, r"inputs\[1\]: got 49 tokens; at most 48"),
        (["a", "a" * 8_000_000], {}, r"inputs\[1\]: .* at most 8000000"),
        (["a"] * 3000, {"prompt": "a" * 3_000_000}, r"inputs\[2\]: .* at most 8000000"),
        (["a", [5] * 49], {}, r"inputs\[1\]: got 49 tokens"),
        (["a", [5, 40]], {}, r"inputs\[1\]\[1\]: got 40"),
        (["a", []], {}, r"inputs\[1\]: makes no token"),
        ([[5]], {"prompt_name": "query"}, "cannot follow a prompt"),
        ("a", {"prompt_name": "passage"}, "options.prompt_name: got 'passage'; this model has 'query', 'document'"),
        ("a", {"prompt": "dog " * 60}, "has no token after its prompt"),
        ("a", {"dimensions": 84}, "dimensions: got 84; must be 1 to 83"),
        ("a", {"dimensions": 0}, "dimensions: got 0"),
        ("a", {"max_length": 2}, "options.max_length: got 2; must be 3 to 300"),
        ("a", {"max_length": 301}, "options.max_length: got 301"),
        ("a", {"priority": 6}, ": priority: got 6"),
        ("a", {"request_id": "x" * 257}, "request_id: got 257"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(embedding, inputs, options, message):
    with pytest.raises(TandemError, match=message):
        embedding.embed(inputs, **options)


def test_the_client_refuses_wrong_arguments(embedding):
    with pytest.raises(TypeError, match="top_n is not an option"):
        embedding.embed("a", top_n=1)
    with pytest.raises(TypeError, match=r"inputs\[1\]"):
        embedding.embed(["a", None])
    with pytest.raises(TypeError, match="documents must be a list"):
        embedding.rerank("a", "one document")
    with pytest.raises(ValueError, match="one of prompt and prompt_name"):
        embedding.embed("a", prompt="", prompt_name="query")


def test_a_model_answers_only_its_own_call(embedding, reranking):
    calls = {
        "only embeds; this call needs a model that generates": lambda: embedding.generate("the"),
        "only embeds; this call needs a model that reranks": lambda: embedding.rerank("the", ["dog"]),
        "only reranks; this call needs a model that embeds": lambda: reranking.embed("the"),
    }
    for message, call in calls.items():
        with pytest.raises(TandemError, match=message) as caught:
            call()
        assert caught.value.code == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("query", ["the lazy dog", "green " * 140, "dog runs " * 200], ids=len)
def test_ranking(reranking, query):
    documents = [*texts(20, longest=400), ""]
    expected = reranker(reranking.folder).predict([(query, each) for each in documents])
    results = reranking.rerank(query, documents).results
    assert_allclose([each.score for each in results], np.sort(expected)[::-1], atol=1e-5)
    assert_allclose([each.score for each in results], [expected[each.index] for each in results], atol=1e-5)
    assert sorted(each.text for each in results) == sorted(documents)
    assert reranking.rerank(query, documents, top_n=3).results == results[:3]


def test_a_prompt_goes_before_the_query(reranking):
    expected = reranker(reranking.folder).predict([("a dog", TEXTS[0])], prompt="green Hills ")
    assert_allclose(reranking.rerank("a dog", TEXTS[:1], prompt="green Hills ").results[0].score, expected, atol=1e-5)


@pytest.mark.slow
def test_more_cut_tokens_than_usage_can_count(reranking):
    ranking = reranking.rerank("a " * 540_000, ["dog"] * 4000, max_length=6, top_n=1)
    assert (ranking.usage.prompt_tokens, ranking.usage.truncated_tokens) == (6 * 4000, 2**31 - 1)


def test_equal_documents_keep_their_order(reranking):
    ranking = reranking.rerank("the", ["a dog runs", "a dog", "a dog jumps"], max_document_tokens=2, top_n=9)
    assert [each.index for each in ranking.results] == [0, 1, 2]
    assert len({each.score for each in ranking.results}) == 1
    assert (ranking.usage.prompt_tokens, ranking.usage.truncated_tokens) == (18, 2)


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([], {}, "documents: got 0"),
        (["a"], {"top_n": 0}, "top_n: got 0"),
        (["a"], {"max_document_tokens": 0}, "max_document_tokens: got 0"),
        (["a", "a " * 300], {"truncate": False}, r"documents\[1\]: got 304 tokens"),
    ],
)
def test_bad_rankings_are_named(reranking, documents, options, message):
    with pytest.raises(TandemError, match=message):
        reranking.rerank("the", documents, **options)


async def test_the_async_client(embedding, reranking):
    async with AsyncClient(embedding.address) as one, AsyncClient(reranking.address) as other:
        assert_array_equal((await one.embed(TEXTS[:3])).vectors, embedding.embed(TEXTS[:3]).vectors)
        assert (await other.rerank("the", TEXTS[:3])).results == reranking.rerank("the", TEXTS[:3]).results


def test_a_call_that_is_given_up_frees_the_engine(embedding):
    with pytest.raises(TandemError, match=r"(?i)deadline"):
        embedding.embed(["dog " * 298] * 3000, max_length=POSITIONS, timeout=0.5)
    embedding.engine.assert_no_leak()


def test_a_long_salt_is_not_copied_to_each_input(embedding):
    """Its copies would pass the largest message that the engine takes."""
    vectors = embedding.embed(["a"] * 100, cache_salt="s" * 2**23).vectors
    assert_allclose(vectors, embedding.embed(["a"] * 100).vectors, atol=1e-5)
