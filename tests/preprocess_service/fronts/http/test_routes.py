"""What is common to the dialects, and the routes that generate nothing."""

import gzip
import http.client
import json
import re
from contextlib import ExitStack, closing

import pytest
import transformers

from preprocess_service.fronts.http.cors import as_browsers_send
from tandem.errors import StartupError
from tandem.options.keywords import KEYWORDS
from tandem_client import Client
from tests.support import services
from tests.support.agents import CONTEXT, ORIGIN, call, say, with_clients

# The smallest body of each dialect, and where its answer has the text.
DIALECTS = {
    "/v1/completions": ({"prompt": "a"}, lambda answer: answer["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": say("a")}, lambda answer: answer["choices"][0]["message"]["content"]),
    "/v1/responses": ({"input": say("a")}, lambda answer: answer["output"][0]["content"][0]["text"]),
    "/v1/messages": (
        {"messages": say("a"), "thinking": {"type": "adaptive"}},
        lambda answer: answer["content"][0]["text"],
    ),
}


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": False, "num_beams": 3, "no_repeat_ngram_size": 2, "bad_words_ids": [[7]]},
        {"do_sample": True, "seed": 5, "top_k": 40, "min_p": 0.05, "temperature": 0.7},
        {"do_sample": False, "guidance_scale": 3.0, "negative_prompt": "dog"},
    ],
)
def test_decoding_options_give_what_they_give_over_grpc(agent, path, options):
    body, text_of = DIALECTS[path]
    options = options | {"max_new_tokens": 12}
    with Client(agent, api_key="alice") as client:
        expected = client.generate("a", **options) if "prompt" in body else client.chat(say("a"), **options)
    assert text_of(call(agent, path, body | options).json) == expected.text


def test_the_description_has_every_option_in_every_dialect(agent):
    description = call(agent, "/openapi.json").json
    schemas = description["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(description))) == schemas.keys()
    for path in DIALECTS:
        reference = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        assert schemas[reference.rpartition("/")[2]]["properties"].keys() >= KEYWORDS.keys()
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            status = call(agent, path.format(name="a"), key=None, method=method.upper()).status
            assert status == (401 if operation["security"] else 200), path


def test_tokenize_and_detokenize(agent):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(agent.model), "the fox</s> é"
    ids = tokenizer(text).input_ids
    answer = call(agent, "/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), CONTEXT)
    assert answer["token_strs"][:4] == ["the", " fo", "x", "</s>"]
    assert call(agent, "/detokenize", {"tokens": ids}).json == {"prompt": text}
    for opens in (True, False):
        expected = tokenizer.apply_chat_template(say("a"), add_generation_prompt=opens)["input_ids"]
        assert (
            call(agent, "/tokenize", {"messages": say("a"), "add_generation_prompt": opens}).json["tokens"] == expected
        )
    assert call(agent, "/detokenize", {"tokens": [1, 10**6]}).json["error"]["param"].startswith("tokens")
    assert call(agent, "/tokenize", {"prompt": "a", "messages": say("a")}).json["error"]["param"] == "prompt"


def test_health_needs_no_key_and_follows_the_engine(agent, agent_model):
    assert call(agent, "/health", key=None).json == {"status": "ok"}
    with services.preprocess(agent_model, http_port=0) as alone:
        assert call(with_clients(alone, ""), "/health").status == 503


def test_cors_is_for_the_origins_given(agent, puppet):
    def preflight(server, origin):
        asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key"}
        return call(server, "/v1/messages", key=None, method="OPTIONS", Origin=origin, **asked).headers

    allowed = preflight(agent, ORIGIN)
    assert (allowed["Access-Control-Allow-Origin"], allowed["Access-Control-Allow-Headers"].lower()) == (
        ORIGIN,
        "x-api-key",
    )
    assert "Access-Control-Allow-Origin" not in preflight(agent, "https://other.example")
    assert "Access-Control-Allow-Origin" not in preflight(puppet, ORIGIN)
    for body in ({"prompt": "a", "stream": True, "max_tokens": 1}, {"prompt": 1}):
        assert call(agent, "/v1/completions", body, Origin=ORIGIN).headers["Access-Control-Allow-Origin"] == ORIGIN


def test_origins_as_people_write_them():
    assert {as_browsers_send(each) for each in (ORIGIN, "HTTPS://Chat.example/", f"{ORIGIN}:443")} == {ORIGIN}
    for wrong in ("chat.example", f"{ORIGIN}/app", "https://*.example", f"{ORIGIN},{ORIGIN}"):
        with pytest.raises(StartupError, match="--cors-origin"):
            as_browsers_send(wrong)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saved_it(puppet, encoding):
    body = '{\r\n"prompt": "é"\r\n}\r\n'.encode(encoding)
    assert call(puppet, "/v1/completions", gzip.compress(body), Content_Encoding="gzip").status == 200
    assert puppet.engine.next().request.inputs.prompt == "é"


FORM = {"Content_Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"\r\n%b\r\n\xff\r\n--b--\r\n'
DEEP = b'{"prompt": "a", "json_schema": ' + b'{"items": ' * 1000 + b"{}" + b"}" * 1001


def form(value, headers=b"", copies=1):
    """A file, after that value of an option."""
    field = b'--b\r\nContent-Disposition: form-data; name="num_beams"\r\n%b\r\n%b\r\n' % (headers, value)
    return field * copies + PART.replace(b'"file"', b'"file"; filename="a"') % b""


@pytest.mark.parametrize(
    ("value", "headers"),
    [
        ("é".encode(), b""),
        (b"\xe9", b"Content-Type: text/plain; charset=latin-1\r\n"),
        (b"w6\r\nk=", b"Content-Transfer-Encoding: BASE64\r\n"),
        (b"=C3=A9", b"Content-Transfer-Encoding: quoted-printable\r\n"),
    ],
)
def test_a_field_of_a_form_is_decoded(puppet, value, headers):
    error = call(puppet, "/v1/audio/transcriptions", form(value, headers), **FORM).json["error"]
    assert error["param"] == "num_beams" and "'é'" in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/completions", b'{"prompt": "a"}', {"Content_Encoding": "gzip"}),
        ("/v1/completions", DEEP, {}),
        ("/v1/completions", b'{"prompt": [' + b"[]," * 1_100_000 + b"[]]}", {}),
        ("/v1/audio/transcriptions", b"--b\r\n\r\nno name\r\n--b--\r\n", FORM),
        ("/v1/audio/transcriptions", b"--b\r\nContent-Disposition: form-d", FORM),
        ("/v1/audio/transcriptions", PART % b"Content-Type: text/plain; charset=x\r\n", FORM),
        ("/v1/audio/transcriptions", PART % b"Content-Transfer-Encoding: x\r\n", FORM),
        ("/v1/audio/transcriptions", PART % b"Content-Type: multipart/mixed; boundary=c\r\n", FORM),
        ("/v1/audio/transcriptions", b"a", {"Content_Type": "multipart/form-data"}),
        ("/v1/audio/transcriptions", form(b"a-a", b"Content-Type: text/plain; charset=punycode\r\n"), FORM),
        ("/v1/audio/transcriptions", form(b"a", copies=1000), FORM),
        ("/v1/audio/transcriptions", form(b"[" + b"[]," * 300_000 + b"[]]", copies=2), FORM),
    ],
    ids=range(12),
)
def test_a_broken_body_is_the_fault_of_its_caller(puppet, path, body, headers):
    answer = call(puppet, path, body, **headers)
    assert (answer.status, answer.json["error"]["param"]) == (400, "body")
    assert call(puppet, "/health").status == 200 and "Traceback" not in puppet.log()


def test_uploads_that_stall_lock_no_one_out(puppet):
    with ExitStack() as stack:
        for _ in range(16):
            upload = stack.enter_context(closing(http.client.HTTPConnection(puppet.root.removeprefix("http://"))))
            upload.putrequest("POST", "/v1/completions")
            upload.putheader("Transfer-Encoding", "chunked")
            upload.endheaders(b"1\r\n{\r\n")
        assert call(puppet, "/v1/completions", {"prompt": "a"}).status == 200
