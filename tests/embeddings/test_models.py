"""Each family and each kind of pooling, in an engine of its own, against sentence-transformers."""

import json

import grpc
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

from preprocess_service.prompts.sentences import SentenceReader
from tandem.checkpoint import find_checkpoint
from tandem.errors import RequestError, StartupError
from tandem.sentence_files import read_sentence_model
from tandem.tensors import decode_tensor
from tandem.v1.embeddings_pb2 import EmbedRequest, RerankRequest
from tandem.v1.engine_pb2 import EngineRequest
from tests.support import sentence_models as tiny_models
from tests.support.engines import start_engine, token_inputs
from tests.support.sentence_models import as_embedder, embedder, reranker, save_decoder, save_encoder, texts

TEXTS = [*texts(12), *texts(3, longest=500), "the <pad> dog <pad> runs"]
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def reader_of(folder):
    checkpoint = find_checkpoint(str(folder), weights=False)
    return SentenceReader(checkpoint, read_sentence_model(checkpoint), checkpoint.load_tokenizer(), 10**6)


def pooling_request(sentences):
    inputs = [token_inputs(ids, token_type_ids=types) for ids, types in sentences.items]
    return EngineRequest(pooling={"inputs": inputs, "unpooled_tokens": sentences.unpooled_tokens})


def pooled(engine, sentences, copies=1):
    answers = engine.chunks([pooling_request(sentences)] * copies)
    first, *others = (decode_tensor(answer.pooled, "pooled") for (answer,) in answers)
    for other in others:
        assert_array_equal(other, first)
    engine.assert_no_leak()
    return first


def embedded(engine, folder, copies=1, **options):
    request = EmbedRequest(inputs=[{"text": text} for text in TEXTS], options=options)
    return pooled(engine, reader_of(folder).for_embedding(request), copies)


@pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "xlm-roberta", pytest.param("camembert", marks=pytest.mark.slow), "mpnet"]
)
def test_encoders_with_every_pooling(tmp_path, model_type):
    as_embedder(save_encoder(tmp_path, model_type), ALL_MODES, normalize=False, include_prompt=False)
    oracle = embedder(tmp_path)
    # The cache holds one long text at a time.
    with start_engine(tmp_path, threads=1, cache_tokens=320) as engine:
        assert_allclose(embedded(engine, tmp_path, copies=3), oracle.encode(TEXTS), atol=2e-4)
        assert_allclose(embedded(engine, tmp_path, prompt="a dog "), oracle.encode(TEXTS, prompt="a dog "), atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("roberta", {}), ("xlm-roberta", {"activation_fn": torch.nn.Identity()}), ("mpnet", {"max_length": 33})],
)
def test_rerankers(tmp_path, model_type, settings):
    tiny_models.save_reranker(tmp_path, model_type, **settings)
    expected = reranker(tmp_path).predict([(TEXTS[0], text) for text in TEXTS])
    sentences = reader_of(tmp_path).for_reranking(RerankRequest(query=TEXTS[0], documents=TEXTS))
    with start_engine(tmp_path, threads=1) as engine:
        logits = pooled(engine, sentences)[:, 0]
    gives_probability = read_sentence_model(find_checkpoint(str(tmp_path), weights=False)).gives_probability
    assert_allclose(1 / (1 + np.exp(-logits)) if gives_probability else logits, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("model_type", "values", "settings"),
    [
        ("qwen3", {"head_dim": 22}, {"step_tokens": 37, "cache_tokens": 512}),
        ("gemma2", {"head_dim": 18, "sliding_window": 11, "final_logit_softcapping": 7.0}, {"eager": True}),
        pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, marks=pytest.mark.slow),
        pytest.param("mistral", {}, {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
)
def test_decoders_pool_their_last_token(tmp_path, model_type, values, settings):
    as_embedder(save_decoder(tmp_path, model_type, **values), "lasttoken", normalize=model_type == "qwen3")
    prompt = "Find the passage that tells of the quick brown fox and of the lazy dog that it jumps over: "
    expected = embedder(tmp_path).encode(TEXTS, prompt=prompt, batch_size=1)
    with start_engine(tmp_path, **{"threads": 1} | settings) as engine:
        assert_allclose(embedded(engine, tmp_path, copies=3, prompt=prompt), expected, atol=2e-4)


def test_a_decoder_shares_the_prompt_within_a_salt(tmp_path):
    as_embedder(save_decoder(tmp_path, "llama"), "lasttoken")

    def cached_tokens(salt):
        request = EngineRequest(pooling={"inputs": [token_inputs([7] * 40, cache_salt=salt)]})
        return engine.chunks([request])[0][0].usage.cached_tokens

    with start_engine(tmp_path, threads=1) as engine:
        assert [cached_tokens(salt) for salt in "aab"] == [0, 32, 0]


def test_an_encoder_with_no_files_of_the_library_pools_by_the_mean(tmp_path):
    save_encoder(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    expected, path = embedder(tmp_path).encode(TEXTS), tmp_path / "model.safetensors"
    old_names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = load_file(path)
    for new, old in old_names.items():
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, path)
    with start_engine(tmp_path, threads=1) as engine:
        assert_allclose(embedded(engine, tmp_path), expected, atol=2e-5)


@pytest.mark.parametrize("settings", [{"precision": "int8"}, {"cache": "quantized"}])
def test_lossy_arithmetic_stays_close(tmp_path, settings):
    as_embedder(save_encoder(tmp_path, "mpnet"), dense=20)
    with start_engine(tmp_path, threads=1, **settings) as engine:
        similarities = (embedded(engine, tmp_path, copies=2) * embedder(tmp_path).encode(TEXTS)).sum(1)
    assert similarities.min() > 0.995


def test_what_an_engine_refuses(embedding):
    def refusal(**fields):
        (answer,) = embedding.engine.chunks([EngineRequest(**fields)])
        assert isinstance(answer, RequestError)
        return answer.message

    good = token_inputs([5, 6])
    assert "only embeds" in embedding.engine.refusal([5], grpc.StatusCode.FAILED_PRECONDITION)
    assert "pooling.inputs: is empty" in refusal(pooling={})
    assert "config.top_k: is set beside pooling" in refusal(pooling={"inputs": [good]}, config={"top_k": 1})
    assert "unpooled_tokens: got 2" in refusal(pooling={"inputs": [good], "unpooled_tokens": 2})
    for bad in ([40], [5] * 301, []):
        assert "inputs[1].decoder_only.prompt_token_ids" in refusal(pooling={"inputs": [good, token_inputs(bad)]})
    for name in ("token_type_ids", "position_ids"):
        assert name in refusal(pooling={"inputs": [token_inputs([5], **{name: [2]})]})


def test_what_stops_an_engine_at_start(tmp_path):
    decoder = as_embedder(save_decoder(tmp_path / "decoder", "llama"), "mean")
    with (
        pytest.raises(StartupError, match="pooling mean; a decoder is served with lasttoken"),
        start_engine(decoder),
    ):
        pass
    encoder = as_embedder(save_encoder(tmp_path / "encoder", "bert"), dense=5)
    with pytest.raises(StartupError, match="does not generate"), start_engine(encoder, assistant_model=str(encoder)):
        pass
    for name, change, message in [
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation of 2_Dense is mine.Tanh"),
        ("2_Dense/config.json", {"out_features": 6}, "last layer gives 5 values, not 6"),
        ("1_Pooling/config.json", {"pooling_mode": ["max", "cls"]}, "rows of 54 values follows one that gives 108"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
    ]:
        before = (encoder / name).read_text()
        (encoder / name).write_text(json.dumps(json.loads(before) | change))
        with pytest.raises(StartupError, match=message), start_engine(encoder):
            pass
        (encoder / name).write_text(before)
