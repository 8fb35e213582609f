"""Real preprocessors on scripted engines: media, keys, TLS, limits, and streams that break."""

import base64
import io
import ssl
import subprocess
import wave
from contextlib import contextmanager

import grpc
import openai
import pytest
from PIL import Image

import tandem_client
from tandem.errors import RequestError
from tandem_client import Client
from tandem_client.loadtest import Plan, run
from tests.preprocess_service import helpers
from tests.preprocess_service.scripted_engine import scripted_front
from tests.support import services
from tests.support.agents import with_clients
from tests.support.fronts import announced

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Hello"}]


@contextmanager
def http_front(model, **settings):
    with scripted_front(model, http_port=0, **settings) as front:
        front.api = openai.OpenAI(base_url=announced(front, "v1"), api_key="alice", max_retries=0)
        yield front


@pytest.fixture(scope="module")
def guarded():
    with http_front(helpers.SMOLVLM, api_key="alice", max_requests=1, max_message_megabytes=16) as front:
        yield front


def chat(api, **options):
    return api.chat.completions.create(**{"model": "scripted", "messages": MESSAGES} | options)


def test_an_image_reaches_the_engine_as_it_does_over_grpc(guarded):
    guarded.engine.reset()
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    settings = {"mm_processor_kwargs": {"do_image_splitting": False}}
    chat(guarded.api, messages=[{"role": "user", "content": content}], extra_body=settings)
    with Client(guarded, api_key="alice") as client:
        client.chat([{"role": "user", "content": [tandem_client.Image(file.getvalue()), "What?"]}], **settings)
    by_http, by_grpc = (guarded.engine.next().request.inputs.decoder_only for _ in range(2))
    assert by_http.prompt_token_ids == by_grpc.prompt_token_ids
    assert by_http.multi_modal_data[0].features == by_grpc.multi_modal_data[0].features
    assert by_http.cache_salt == by_grpc.cache_salt != ""


def test_every_dialect_shows_the_model_the_same_image(guarded):
    guarded.engine.reset()
    Image.new("RGB", (40, 30), "blue").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png", "data": data}
    server = with_clients(guarded, "scripted")
    options = {"model": "scripted", "extra_body": {"mm_processor_kwargs": {"do_image_splitting": False}}}

    def ask(image, kind="text"):
        return [{"role": "user", "content": [{"type": kind, "text": "What?"}, image]}]

    chat(server.openai, messages=ask({"type": "image_url", "image_url": {"url": url}}), **options)
    server.openai.responses.create(input=ask({"type": "input_image", "image_url": url}, "input_text"), **options)
    server.anthropic.messages.create(messages=ask({"type": "image", "source": source}), max_tokens=5, **options)
    first, *others = (guarded.engine.next().request.inputs.decoder_only for _ in range(3))
    assert first.multi_modal_data and others == [first, first]
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.responses.create(input=ask({"type": "input_image", "image_url": url[:40] + "AA"}), **options)
    assert caught.value.param == "input[0].content[1].image_url"


def test_keys_and_the_size_limit(guarded):
    stranger = guarded.api.with_options(api_key="mallory")
    for call in (stranger.models.list, lambda: chat(stranger)):
        with pytest.raises(openai.AuthenticationError):
            call()
    with pytest.raises(openai.APIStatusError) as caught:
        chat(guarded.api, user="x" * 17 * 2**20)
    assert caught.value.status_code == 413


def test_a_full_server_says_when_to_retry_and_a_closed_stream_frees_its_place(guarded):
    guarded.engine.reset()
    guarded.engine.script = lambda submission: submission.send({"text_bytes": b"a", "token_ids": [5]})
    with chat(guarded.api, stream=True), pytest.raises(openai.RateLimitError) as caught:
        chat(guarded.api)
    assert int(caught.value.response.headers["Retry-After"]) >= 1
    assert guarded.engine.next().cancelled.wait(30)

    with chat(guarded.api, stream=True) as stream, pytest.raises(openai.APIError, match="it broke"):
        guarded.engine.next().fail(RequestError(grpc.StatusCode.INVALID_ARGUMENT, "it broke"))
        list(stream)


def test_transcriptions():
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(bytes(32000))
    segment = {"start_seconds": 0.5, "end_seconds": 61.25, "text": " a <b>"}
    output = {"text_bytes": b" a <b>", "segments": [segment], "language": "en", "finish_reason": "FINISH_REASON_EOS"}
    with http_front(helpers.WHISPER) as front:
        front.engine.script = lambda submission: submission.finish(output)

        def transcribe(data=None, **options):
            return front.api.audio.transcriptions.create(model="scripted", file=data or file.getvalue(), **options)

        assert transcribe(language="de", extra_body={"num_beams": 5}).text == "a <b>"
        config = front.engine.next().request.config
        assert (config.transcription.language, config.num_beams, config.do_sample) == ("de", 5, False)
        wanted = config.transcription
        assert (wanted.compression_ratio_threshold, wanted.logprob_threshold, wanted.no_speech_threshold) == (
            2.4,
            -1,
            0.6,
        )
        assert (wanted.temperatures, wanted.skip_silence) == ([0, 0.2, 0.4, 0.6, 0.8, 1], True)
        transcribe(temperature=0.3, prompt="12", chunking_strategy="auto", extra_body={"skip_silence": False})
        wanted = (config := front.engine.next().request.config).transcription
        assert (config.do_sample, wanted.temperatures, wanted.skip_silence) == (True, [], False)
        assert (wanted.initial_prompt, wanted.split_at_silences, wanted.use_default_task) == ("12", True, True)
        assert transcribe(temperature=0, extra_body={"custom_generate": "a", "stream": 0}).text == "a <b>"
        wanted = (config := front.engine.next().request.config).transcription
        assert (config.HasField("do_sample"), config.do_sample, wanted.skip_silence) == (True, False, True)
        assert (wanted.temperatures, wanted.HasField("logprob_threshold")) == ([], False)
        assert transcribe(response_format="srt") == "1\n00:00:00,500 --> 00:01:01,250\na <b>\n"
        assert transcribe(response_format="vtt") == "WEBVTT\n\n00:00:00.500 --> 00:01:01.250\na &lt;b&gt;\n"
        assert transcribe(response_format="verbose_json").segments[0].end == 61.25
        verbose = front.api.audio.translations.with_raw_response.create(
            model="scripted", file=file.getvalue(), response_format="verbose_json"
        )
        assert openai.types.audio.TranslationVerbose.model_validate_json(verbose.text, strict=True).duration == 1
        delta, done = (event.to_dict() for event in transcribe(stream=True))
        assert delta == {"type": "transcript.text.delta", "delta": "a <b>"}
        assert done == {"type": "transcript.text.done", "text": "a <b>"}
        for options, param in (
            ({"data": b"not audio"}, "file"),
            ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
            ({"extra_body": {"return_timestamps": "word"}}, "return_timestamps"),
            ({"response_format": "vtt", "extra_body": {"return_token_timestamps": True}}, "return_token_timestamps"),
            ({"stream": True, "response_format": "srt"}, "stream"),
            ({"include": ["logprobs"]}, "include[]"),
            ({"prompt": "a", "extra_body": {"initial_prompt": "b"}}, "prompt"),
        ):
            with pytest.raises(openai.BadRequestError) as caught:
                transcribe(**options)
            assert caught.value.param == param


def test_mutual_tls(live, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    tls = {"tls_cert": cert, "tls_key": key}
    with services.preprocess(live.model, engine=live.engine, http_port=0, tls_client_ca=cert, **tls) as front:
        url = announced(front, "v1")
        plan = Plan(target=url, security=tls | {"tls_ca": cert}, requests=1, prompts=["a"], max_new_tokens=2)
        assert run(plan).main.completed == 1
        anonymous = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
        with pytest.raises(openai.APIConnectionError):
            openai.OpenAI(base_url=url, api_key="a", http_client=anonymous, max_retries=0).models.list()
