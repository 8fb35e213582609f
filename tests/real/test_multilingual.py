"""mBART shares its SentencePiece model with XLM-RoBERTa, whose checkpoint is the smaller download."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.support.shapes.translation import SHAPES

pytestmark = pytest.mark.slow

TEXT = "Şeful ONU declară că nu există o soluţie militară în Siria"
# As in the published mBART checkpoints.
ENGLISH, ROMANIAN = 250004, 250020


@pytest.fixture(
    scope="module", params=[("MBartTokenizer", 250027), ("MBart50Tokenizer", 250054)], ids=lambda each: each[0]
)
def model(request, tmp_path_factory):
    (tokenizer_class, vocab_size), folder = request.param, tmp_path_factory.mktemp("mbart")
    ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    values = SHAPES["mbart-untied"][1] | ids | {"vocab_size": vocab_size}
    torch.manual_seed(0)
    transformers.MBartForConditionalGeneration(transformers.MBartConfig(**values)).save_pretrained(folder)
    shutil.copy(hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"), folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return folder


def test_the_real_vocabulary_with_random_weights(client, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, src_lang="ro_RO")
    inputs, is_first = tokenizer(TEXT, return_tensors="pt"), isinstance(tokenizer, transformers.MBartTokenizer)
    assert inputs.input_ids[0, -1 if is_first else 0] == ROMANIAN
    options = {"max_new_tokens": 30, "do_sample": True, "top_k": 0}
    target = {"decoder_start_token_id" if is_first else "forced_bos_token_id": ENGLISH}
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    torch.manual_seed(1)
    expected = reference.generate(**inputs, **options, **target)[0, 1:].tolist()

    result = client.generate(TEXT, source_language="ro_RO", target_language="en_XX", seed=1, **options)
    assert result.token_ids == expected
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
