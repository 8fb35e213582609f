"""Prompts for T5 and Marian, through Preprocess."""

import io
import json

import numpy as np
import pytest
import sentencepiece
import transformers

from tandem.tensors import encode_tensor
from tandem.v1 import generation_pb2
from tests.preprocess_service.helpers import T5, preprocess, refused, stub
from tests.support import services

TEXT = "translate English to German: The house is wonderful."
VECTORS = encode_tensor(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32))
CONTEXT = 512


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(T5)


def test_a_plain_prompt_is_the_encoders(t5, tokenizer):
    inputs = preprocess(t5, text=TEXT)
    assert inputs.encoder_decoder.encoder_prompt_token_ids == tokenizer(TEXT).input_ids
    assert inputs == preprocess(t5, encoder_decoder={"encoder": {"text": TEXT}})


def test_a_prefix_has_no_special_tokens_and_is_not_truncated(t5, tokenizer):
    pair = {"encoder": {"text": TEXT}, "decoder": {"text": "Das Haus ist nicht sehr"}}
    inputs = preprocess(t5, encoder_decoder=pair, tokenization={"truncate_to": 4}).encoder_decoder
    assert inputs.encoder_prompt_token_ids == tokenizer(TEXT, truncation=True, max_length=4).input_ids
    assert inputs.decoder_prompt_token_ids == tokenizer("Das Haus ist nicht sehr").input_ids[:-1]


def test_embeds_and_encoder_outputs_keep_their_meaning(t5):
    assert preprocess(t5, embeds=VECTORS).encoder_decoder.encoder_prompt_embeds == VECTORS
    pair = {"encoder_outputs": VECTORS, "decoder": {"tokens": {"ids": [5, 6], "position_ids": [1, 2]}}}
    inputs = preprocess(t5, encoder_decoder=pair).encoder_decoder
    assert inputs.encoder_outputs == VECTORS
    assert not inputs.HasField("encoder_prompt_embeds")
    assert (inputs.decoder_prompt_token_ids, inputs.decoder_position_ids) == ([5, 6], [1, 2])


def test_an_encoder_may_fill_its_context_and_a_decoder_may_not(t5):
    def send(encoder, decoder):
        pair = {"encoder": {"tokens": {"ids": [5] * encoder}}, "decoder": {"tokens": {"ids": [5] * decoder}}}
        return preprocess(t5, encoder_decoder=pair).encoder_decoder

    assert len(send(CONTEXT, CONTEXT - 2).encoder_prompt_token_ids) == CONTEXT
    with refused("prompt.encoder_decoder.encoder.tokens.ids", CONTEXT + 1, CONTEXT):
        send(CONTEXT + 1, 1)
    with refused("prompt.encoder_decoder.decoder.tokens", "start token"):
        send(1, CONTEXT - 1)


@pytest.mark.parametrize(
    ("pair", "field"),
    [
        ({}, "encoder"),
        ({"decoder": {"text": "a"}}, "encoder"),
        ({"encoder": {"text": "a"}, "decoder": {"embeds": VECTORS}}, "decoder.embeds"),
        ({"encoder": {"text": "a"}, "decoder": {"text": "a", "media": [{}]}}, "decoder.media"),
        ({"encoder": {"text": "a"}, "decoder": {"tokens": {"ids": [-1]}}}, "decoder.tokens.ids[0]"),
        ({"encoder": {"tokens": {"ids": [5], "position_ids": [3]}}}, "encoder.tokens.position_ids"),
        ({"encoder": {"tokens": {"ids": [5], "token_type_ids": [1]}}}, "encoder.tokens.token_type_ids"),
        ({"encoder_outputs": encode_tensor(np.zeros((2, 7), np.float32))}, "encoder_outputs.shape"),
    ],
)
def test_bad_pairs(t5, pair, field):
    with refused(f"prompt.encoder_decoder.{field}"):
        preprocess(t5, encoder_decoder=pair)


@pytest.mark.parametrize("keep", [False, True])
def test_detokenize_spaces_sentencepiece_as_its_tokenizer_does(t5, tokenizer, keep):
    ids = tokenizer("Das Haus <extra_id_0> ist wunderbar.").input_ids
    for part in (ids, ids[1:], ids[-4:]):
        reply = stub(t5).Detokenize(generation_pb2.DetokenizeRequest(token_ids=part, keep_special_tokens=keep))
        assert reply.text == tokenizer.backend_tokenizer.decode(part, skip_special_tokens=not keep)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_reads_its_prefix_with_the_target_languages_model(tmp_path):
    pieces = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for name, corpus in (("source", "the house is very wonderful"), ("target", "das haus ist sehr wunderbar")):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([corpus] * 9), model_writer=model, vocab_size=30, model_type="bpe", minloglevel=2
        )
        (tmp_path / f"{name}.spm").write_bytes(model.getvalue())
        trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        for index in range(3, len(trained)):
            pieces.setdefault(trained.id_to_piece(index), len(pieces))
    (tmp_path / "vocab.json").write_text(json.dumps(pieces))
    tokenizer = transformers.MarianTokenizer(
        *(str(tmp_path / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )
    tokenizer.save_pretrained(tmp_path)
    transformers.MarianConfig(vocab_size=len(pieces), pad_token_id=2, decoder_start_token_id=2).save_pretrained(
        tmp_path
    )

    with services.preprocess(tmp_path) as front:
        pair = {"encoder": {"text": "the house"}, "decoder": {"text": "das haus ist"}}
        inputs = preprocess(front, encoder_decoder=pair).encoder_decoder
        assert inputs.encoder_prompt_token_ids == tokenizer("the house").input_ids
        assert inputs.decoder_prompt_token_ids == tokenizer(text_target="das haus ist").input_ids[:-1]
        ids = tokenizer(text_target="das haus ist sehr wunderbar").input_ids
        assert (
            stub(front).Detokenize(generation_pb2.DetokenizeRequest(token_ids=ids)).text
            == "das haus ist sehr wunderbar"
        )
