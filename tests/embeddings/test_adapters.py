"""Adapters on embedders and rerankers, against peft."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from tandem.errors import StartupError
from tandem.tensors import decode_tensor
from tandem.v1.engine_pb2 import EngineRequest
from tandem_client import Client
from tests.support.adapters import apply_adapter, flags, save_adapter
from tests.support.engines import start_engine, token_inputs
from tests.support.sentence_models import as_embedder, embedder, save_decoder, save_encoder, save_reranker, texts

TEXTS = texts(9)


@pytest.mark.slow
def test_an_adapter_that_sentence_transformers_saved(tmp_path, served):
    base, folder = as_embedder(save_encoder(tmp_path / "base", "bert"), max_length=40), tmp_path / "adapter"
    oracle = embedder(base)
    bare = oracle.encode(TEXTS)
    oracle.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=3, init_lora_weights=False))
    oracle.save(str(folder), create_model_card=False)
    with served(base, adapter=flags({"own": folder})) as client, Client(client.address, model="own") as adapted:
        assert_allclose(adapted.embed(TEXTS).vectors, oracle.encode(TEXTS), atol=1e-5)
        assert_allclose(client.embed(TEXTS).vectors, bare, atol=1e-5)
    assert np.abs(oracle.encode(TEXTS) - bare).max() > 1e-3

    path = folder / "1_Pooling/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pooling_mode": "cls"}))
    with pytest.raises(StartupError, match="files differ"), start_engine(base, adapter=flags({"own": folder})):
        pass


@pytest.mark.parametrize(
    "name", ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("roberta", "qwen2"))]
)
def test_a_reranker_with_its_head_and_a_decoder_share_steps_with_their_bases(tmp_path, name):
    reranks, base = name != "qwen2", tmp_path / "base"
    if reranks:
        kind, settings = transformers.AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}
        save_reranker(base, name)
    else:
        kind, settings = transformers.AutoModel, {}
        as_embedder(save_decoder(base, name), "lasttoken", normalize=False)
    adapter = save_adapter(kind.from_pretrained(base), tmp_path / "adapter", **settings)
    inputs = [[0, *range(5, 5 + length), 2] for length in (3, 12, 7)]

    def expected(model):
        with torch.no_grad():
            return [
                model(torch.tensor([ids]))[0][0] if reranks else model(torch.tensor([ids]))[0][0, -1] for ids in inputs
            ]

    requests = [EngineRequest(pooling={"inputs": map(token_inputs, inputs)}, adapter=each) for each in ["", "own"] * 4]
    with start_engine(base, threads=1, adapter=flags({"own": adapter})) as engine:
        found = [decode_tensor(answer.pooled, "pooled") for (answer,) in engine.chunks(requests)]
    assert_array_equal(found, found[:2] * 4)
    assert_allclose(found[0], expected(kind.from_pretrained(base)), atol=1e-4)
    assert_allclose(found[1], expected(apply_adapter(kind.from_pretrained(base), adapter)), atol=1e-4)
