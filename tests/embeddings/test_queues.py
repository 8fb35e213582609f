"""Which of the preprocessor's two pools of threads tokenizes a call."""

from unittest.mock import MagicMock

import pytest

from preprocess_service.pooling import Pooling
from tandem.checkpoint import find_checkpoint
from tandem.v1.embeddings_pb2 import EmbedRequest, RerankRequest
from tests.support.sentence_models import save_encoder, save_reranker


@pytest.mark.parametrize("reranks", [False, True])
async def test_a_prompt_or_a_query_weighs_once_for_each_text(tmp_path, monkeypatch, reranks):
    checkpoint = find_checkpoint(str((save_reranker if reranks else save_encoder)(tmp_path, "bert")), weights=False)
    stages, settings = MagicMock(), MagicMock(max_batch_size=4096)
    stages.server.listen.max_unread_megabytes = 128
    stages.server.admission.place().__exit__.return_value = False
    monkeypatch.setattr("preprocess_service.pooling.off_loop", off_loop := MagicMock(side_effect=InterruptedError))
    pooling, repeated = Pooling(checkpoint, checkpoint.load_tokenizer(), settings, MagicMock(), stages), "dog " * 250
    for count in (2, 2000):
        if reranks:
            call = pooling.rerank(RerankRequest(query=repeated, documents=["a"] * count), MagicMock())
        else:
            call = pooling.embed(
                EmbedRequest(inputs=[{"text": "a"}] * count, options={"prompt": repeated}), MagicMock()
            )
        with pytest.raises(InterruptedError):
            await call
    assert [each.kwargs["is_light"] for each in off_loop.call_args_list] == [True, False]
