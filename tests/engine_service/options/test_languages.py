"""source_language and target_language do what each family's documentation does to its tokenizer and generate()."""

import functools
import json
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

from tandem_client import Client
from tests.support import services
from tests.support.calls import generate_at_once
from tests.support.engines import start_engine, token_inputs
from tests.support.fronts import announced
from tests.support.multilingual import save_multilingual
from tests.tandem_cli.running import assert_one_line_failure, tandem

# Longer than a block of the cache.
TEXT = "das Haus ist sehr schön, la maison est très belle, дом очень красивый"
CODES = {
    "mbart-25": ("de_DE", "fr_XX", "ru_RU"),
    "mbart-50": ("de_DE", "fr_XX", "sl_SI"),
    "m2m100": ("de", "fr", "ast"),
    "nllb": ("deu_Latn", "fra_Latn", "rus_Cyrl"),
    "nllb-legacy": ("deu_Latn", "fra_Latn", "rus_Cyrl"),
}
LENGTH = {"max_new_tokens": 20, "min_new_tokens": 20}


class Reference:
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        # As the preprocessor sends it.
        self.prompt = self.tokenizer.encode(TEXT)

    def id(self, code):
        return self.tokenizer.get_lang_id(code) if self.kind == "m2m100" else self.tokenizer.convert_tokens_to_ids(code)

    def generate(self, source_language=None, target_language=None, prefix=(), **options):
        inputs = {"input_ids": torch.tensor([self.prompt])}
        if source_language:
            self.tokenizer.src_lang = source_language
            inputs = self.tokenizer(TEXT, return_tensors="pt")
        if target_language:
            name = "decoder_start_token_id" if self.kind == "mbart-25" else "forced_bos_token_id"
            options[name] = self.id(target_language)
        if prefix:
            options["decoder_input_ids"] = torch.tensor([prefix])
        result = self.model.generate(**inputs, **LENGTH, **options, return_dict_in_generate=True, output_logits=True)
        tokens = result.sequences[0, -LENGTH["max_new_tokens"] :].tolist()
        return tokens, pytest.approx(result.logits[0][0].log_softmax(-1)[tokens[0]].item(), abs=1e-4)

    def text(self, ids):
        """The tiny models have more ids than their tokenizers."""
        known = [token for token in ids if token < len(self.tokenizer)]
        return self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def reference_of(tiny, tmp_path_factory):
    return functools.cache(lambda kind: Reference(kind, save_multilingual(kind, tiny, tmp_path_factory.mktemp(kind))))


def outcome(result):
    """A random model's tokens hardly depend on one of its prompt's. Their logprobs do."""
    return result.token_ids, result.logprobs[0].logprob


def with_prefix(reference, prefix, **fields):
    return token_inputs(reference.prompt, has_encoder=True, decoder_prompt_token_ids=prefix, **fields)


@pytest.mark.parametrize("kind", CODES)
def test_languages_in_one_batch_and_from_the_cache(reference_of, kind):
    reference, (german, french, other) = reference_of(kind), CODES[kind]
    pairs = [(german, french), (other, french), (german, other), (None, french), (german, None)]
    cases = [{"source_language": source, "target_language": target} for source, target in pairs]
    cases = [{name: code for name, code in case.items() if code} for case in cases]
    cases.append(cases[0] | {"num_beams": 3})
    with start_engine(reference.folder) as engine:
        expected = [reference.generate(**case) for case in cases]
        for _ in range(2):
            results = engine.all([(reference.prompt, case | LENGTH | {"logprobs": 0}) for case in cases])
            assert [outcome(result) for result in results] == expected
        assert all(result.usage.cached_tokens for result in results)
        assert outcome(results[1]) != expected[0]
        assert engine.generate(reference.prompt, **results[0].config).token_ids == expected[0][0]

        target, words = reference.id(french), [20, 21]
        whole = [target, *words] if kind == "mbart-25" else [2, target, *words]
        continued = reference.generate(**cases[0], prefix=whole)
        for prefix in (words, [target, *words], whole):
            result = engine.generate(with_prefix(reference, prefix), **cases[0], **LENGTH, logprobs=0)
            assert outcome(result) == continued


def test_guidance_reads_the_negative_prompt_in_the_same_language(reference_of):
    reference = reference_of("nllb")
    default, german = reference.id("eng_Latn"), reference.id("deu_Latn")
    options = LENGTH | {"guidance_scale": 3.0, "logprobs": 0, "processed_logprobs": True}
    with start_engine(reference.folder) as engine:
        named = engine.generate(
            [default, 9, 2], negative_prompt_ids=[default, 8, 2], source_language="deu_Latn", **options
        )
        assert named.outputs == engine.generate([german, 9, 2], negative_prompt_ids=[german, 8, 2], **options).outputs


@pytest.mark.parametrize("kind", ["mbart-25", "mbart-50"])
def test_refusals_name_the_field(reference_of, kind):
    reference = reference_of(kind)
    prompt, russian = reference.prompt, reference.id("ru_RU")
    with start_engine(reference.folder) as engine:
        for name in ("source_language", "target_language"):
            assert engine.refusal(prompt, **{name: "de"}).startswith(f"config.{name}: got 'de'; must be one of")
            assert engine.refusal(prompt, **{name: "de"}).endswith("such as de_DE")
            assert engine.refusal(prompt, **{name: ""}).startswith(f"config.{name}: got ''")
        assert engine.refusal([9, 2], source_language="de_DE").startswith(
            "config.source_language: got 'de_DE'; it needs"
        )
        conflicts = [
            (prompt, {"forced_bos_token_id": russian}, "forced_bos_token_id says otherwise"),
            (with_prefix(reference, [russian, 9]), {}, "prefix begins with the token of 'ru_RU'"),
            (prompt, {"decoder_start_token_id": 2}, "decoder_start_token_id says otherwise")
            if kind == "mbart-25"
            else (with_prefix(reference, [8, 9], decoder_position_ids=[3, 4]), {}, "position_ids"),
        ]
        for given, options, reason in conflicts:
            message = engine.refusal(given, target_language="de_DE", **options)
            assert message.startswith("config.target_language: got 'de_DE'")
            assert reason in message


def test_a_model_with_no_languages(llama):
    for name in ("source_language", "target_language"):
        assert llama.refusal([5], **{name: "de"}).startswith(f"config.{name}: got 'de', but this model has no language")


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    except urllib.error.HTTPError as error:
        return json.load(error)


@pytest.mark.parametrize(
    "kind",
    [
        "m2m100",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("mbart-25", "mbart-50", "nllb", "mt5", "pegasus")),
    ],
)
def test_text_through_every_front(reference_of, kind):
    reference = reference_of(kind)
    cases = [{"source_language": source, "target_language": CODES[kind][1]} for source in CODES.get(kind, ())] or [{}]
    expected = [reference.generate(**case) for case in cases]
    with (
        start_engine(reference.folder) as engine,
        services.preprocess(reference.folder, engine=engine.address, http_port=0) as front,
        Client(front) as client,
    ):
        results = generate_at_once(client, [(TEXT, case | LENGTH | {"logprobs": 0}) for case in cases] * 4)
        assert [outcome(result) for result in results] == expected * 4
        assert [result.text.strip() for result in results] == [reference.text(ids).strip() for ids, _ in expected] * 4
        assert "libtorch" not in Path(f"/proc/{front.process.pid}/maps").read_text()
        assert client.generate(TEXT, choices=["très belle"], **cases[0]).text == "très belle"

        url = f"{announced(front, 'v1')}/completions"
        assert post(url, prompt=TEXT, temperature=0, **cases[0], **LENGTH)["choices"][0]["text"] == results[0].text
        assert post(url, prompt=TEXT, target_language="Klingon")["error"]["param"] == "target_language"

        command = ["generate", TEXT, "--target", front, "--option", "min_new_tokens=20", "--max-new-tokens", 20]
        assert tandem(*command, *services.as_flags(**cases[0])).stdout == results[0].text + "\n"
        assert_one_line_failure(tandem(*command, "--source-language", "Klingon"), "source_language", "Klingon")
