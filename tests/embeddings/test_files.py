"""What the sentence-transformers files say, and the tokens that follow from them."""

import json
import random
import shutil

import pytest
import transformers

from preprocess_service.prompts.sentences import SentenceReader
from tandem.checkpoint import find_checkpoint
from tandem.errors import FieldError, StartupError
from tandem.sentence_files import read_sentence_model
from tandem.v1.embeddings_pb2 import EmbedRequest, RerankRequest
from tests.support.sentence_models import as_embedder, embedder, save_encoder, save_reranker, texts, word_tokenizer

OWN, WHOLE, POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return as_embedder(save_encoder(tmp_path_factory.mktemp("saved"), "bert"), "cls", dense=9, prompts={"query": "a "})


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path, dirs_exist_ok=True)


def read(folder):
    return read_sentence_model(find_checkpoint(str(folder), weights=False))


def reader(folder):
    checkpoint = find_checkpoint(str(folder), weights=False)
    return SentenceReader(checkpoint, read(folder), checkpoint.load_tokenizer(), 10**6)


def change(folder, name, **values):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(saved, folder, encoding):
    for path in folder.rglob("*.json"):
        if not path.name.startswith("tokenizer"):
            path.write_text(path.read_text() + "\n\n", encoding, newline="\r\n")
    assert read(folder) == read(saved)


def test_the_flags_of_older_releases(folder):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (folder / POOLING).write_text(json.dumps({"word_embedding_dimension": 54} | flags))
    assert read(folder).modes == embedder(folder)[1].pooling_mode == ("cls", "mean")


def test_a_flag_in_quotes_is_not_taken_for_true(folder):
    (folder / POOLING).write_text(json.dumps({"pooling_mode_mean_tokens": "true", "pooling_mode_cls_token": "false"}))
    assert read(folder).modes == ("mean",)


def test_an_error_names_the_file_that_was_read(folder):
    (folder / OWN).unlink()
    (folder / "sentence_roberta_config.json").write_text('{"max_seq_length": 0}')
    with pytest.raises(StartupError, match=r"sentence_roberta_config\.json, max_seq_length is 0"):
        read(folder)


def test_a_reranker_in_a_folder_of_its_own_is_refused(tmp_path):
    save_reranker(tmp_path, "bert", max_length=33)
    (module,) = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([module | {"path": "0_Transformer"}]))
    with pytest.raises(StartupError, match="in the folder 0_Transformer"):
        read(tmp_path)


def test_case_length_and_a_default_prompt(folder):
    (folder / OWN).write_text(json.dumps({"max_seq_length": 17, "do_lower_case": True}))
    change(folder, WHOLE, default_prompt_name="query")
    given, oracle = texts(20), embedder(folder)
    found = reader(folder).for_embedding(EmbedRequest(inputs=[{"text": text} for text in given])).items
    assert [list(each.ids) for each in found] == [
        oracle.preprocess([text], "a ")["input_ids"][0].tolist() for text in given
    ]


@pytest.mark.parametrize(("model_type", "side"), [("bert", "right"), ("roberta", "left")])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(tmp_path, model_type, side):
    tokenizer = word_tokenizer(has_types=model_type == "bert", truncation_side=side)
    tokenizer.save_pretrained(save_reranker(tmp_path, model_type))
    ours, draw = reader(tmp_path), random.Random(0)
    for query, document in zip(texts(500, 12, seed=1), texts(500, 12, seed=2), strict=True):
        length = draw.randint(6, 24)
        request = RerankRequest(query=query, documents=[document], options={"max_length": length})
        ((ids, types),) = ours.for_reranking(request).items
        expected = tokenizer(query, document, truncation="longest_first", max_length=length)
        assert (list(ids), list(types)) == (expected["input_ids"], expected.get("token_type_ids", []))


def test_a_query_counts_towards_the_limit_with_each_document(tmp_path):
    request = RerankRequest(query="dog " * 296, documents=["a"] * 4000)
    with pytest.raises(FieldError, match=r"documents\[3333\]: brings the call to 1000200 tokens"):
        reader(save_reranker(tmp_path, "bert")).for_reranking(request)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (OWN, {"query_length": 32}, "query_length is 32: it is not served"),
        (OWN, {"max_seq_length": -1}, "max_seq_length is -1"),
        (OWN, {"transformer_task": "fill-mask"}, "transformer_task is 'fill-mask'"),
        (OWN, {"modality_config": {"message": {}}}, "modality_config.message"),
        (OWN, {"processing_kwargs": {"text": {"max_length": 8}}}, "processing_kwargs"),
        (WHOLE, {"model_type": "SparseEncoder"}, "model_type is 'SparseEncoder'"),
        (WHOLE, {"model_type": "CrossEncoder"}, "classifier with 9 labels"),
        (WHOLE, {"default_prompt_name": "gone"}, "default_prompt_name 'gone'"),
        (POOLING, {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        (POOLING, {"pooling_mode_max_tokens": "maybe"}, "pooling_mode_max_tokens is 'maybe'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual is True"),
    ],
)
def test_a_setting_that_is_not_served_is_named(folder, name, values, message):
    change(folder, name, **values)
    with pytest.raises(StartupError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-9], "modules.json is not valid JSON"),
        (lambda text: "{}", "the content is {}"),
        (lambda text: "[]", "its modules are none"),
        (lambda text: text.replace('.Normalize"', '.LSTM"'), "Transformer, Pooling, Dense, LSTM"),
        (lambda text: text.replace('"sentence_transformers.', '"mine.', 1), "its modules are mine"),
        (lambda text: text.replace("1_Pooling", "../1_Pooling"), "1.path is '../1_Pooling'"),
        (lambda text: text.replace("1_Pooling", "gone"), "no gone/config.json"),
    ],
)
def test_modules_that_are_not_served(folder, edit, message):
    (folder / "modules.json").write_text(edit((folder / "modules.json").read_text()))
    with pytest.raises(StartupError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("SequenceClassification", {"num_labels": 3}, "classifier with 3 labels"),
        ("SequenceClassification", {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Tanh"),
        ("TokenClassification", {}, "BertForTokenClassification, whose head"),
    ],
)
def test_other_heads(tmp_path, kind, values, message):
    with pytest.raises(StartupError, match=message):
        read(save_encoder(tmp_path, "bert", getattr(transformers, f"AutoModelFor{kind}"), **values))
