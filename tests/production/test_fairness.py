"""Keys with terms, priorities and rate limits, through both hops."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine_service.intake.claims import read_claim
from tandem.errors import FieldError, StartupError
from tandem.security.keys import ApiKeys, read_keys_with_terms
from tandem.security.terms import Terms
from tandem.v1.engine_pb2 import EngineRequest, Sender
from tandem_client import Client, TandemError
from tests.production.test_security import SAVED_AS
from tests.support import services
from tests.support.engines import start_engine
from tests.support.fronts import announced

KEYS = """\
plain
bulk name=bulk
urgent name=chat weight=2.5 max_priority=3  # the web team
slow\tname=nightly   max_priority=-1 requests_per_minute=2
"""
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
SHORT = {"max_new_tokens": 2}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys.txt").write_text(KEYS)
    settings = {"threads": 1, "cache_tokens": 512, "http_port": 0, "metrics_port": 0}
    with services.serve(tiny("llama"), api_key_file=file, **settings) as service:
        yield service


def refusal(server, key, **options):
    with Client(server, api_key=key) as client, pytest.raises(TandemError) as caught:
        client.generate("a", **SHORT, **options)
    return caught.value


def by_key(server):
    with urllib.request.urlopen(announced(server, "metrics")) as page:
        samples = [each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples]
    return {(each.name.removeprefix("tandem_engine_key_"), each.labels.get("key")): each.value for each in samples}


def test_another_key_passes_a_batch_that_fills_the_cache_and_no_token_changes(server):
    prompts, long = [f"prompt {number}" for number in range(100)], {"max_new_tokens": 100, "eos_token_id": []}
    with Client(server, api_key="bulk") as heavy, Client(server, api_key="urgent") as light:
        alone = [heavy.generate(prompt, **long).token_ids for prompt in prompts[:8]]
        with ThreadPoolExecutor(1) as pool:
            batch = pool.submit(lambda: list(heavy.generate_batch(prompts, **long)))
            services.wait_until(lambda: by_key(server).get(("waiting_requests", "bulk"), 0) > 20)
            assert light.generate(prompts[0], priority=3, **long).token_ids == alone[0]
            assert not batch.done()
            assert [result.token_ids for result in batch.result()[:8]] == alone
    metrics = by_key(server)
    assert (metrics["generated_tokens_total", "chat"], metrics["waiting_requests", "chat"]) == (100, 0)
    assert metrics["queue_seconds_total", "bulk"] > 0
    assert metrics["prompt_tokens_total", "bulk"] > metrics["requests_total", "bulk"] == 108


def test_a_priority_above_the_keys_is_refused(server):
    for key, priority in (("plain", 1), ("urgent", 4)):
        error = refusal(server, key, priority=priority)
        assert error.code == grpc.StatusCode.PERMISSION_DENIED
        assert "priority" in str(error)
    assert refusal(server, "urgent", priority=6).code == grpc.StatusCode.INVALID_ARGUMENT
    with openai.OpenAI(base_url=announced(server, "v1"), api_key="plain") as client:
        model = client.models.list().data[0].id
        with pytest.raises(openai.PermissionDeniedError, match="priority"):
            client.completions.create(model=model, prompt="a", extra_body={"priority": 1})


def test_a_rate_limit_says_when_to_return_and_binds_one_key(server):
    with openai.OpenAI(base_url=announced(server, "v1"), api_key="slow", max_retries=0) as client:
        call = {"model": client.models.list().data[0].id, "prompt": "a", "max_tokens": 1}
        for _ in range(2):
            client.completions.create(**call)
        with pytest.raises(openai.RateLimitError, match="2 requests a minute") as caught:
            client.completions.create(**call)
    assert 1 < float(caught.value.response.headers["retry-after"]) < 33
    with Client(server, api_key="plain") as client:
        assert client.generate("a", **SHORT).token_ids


def test_an_engine_checks_the_sender(tiny):
    with start_engine(tiny("llama")) as engine:
        request = engine.request([5], **SHORT)
        request.sender.id = "someone"
        (error,) = engine.chunks([request])
        assert error.message.startswith("sender.weight")


def caller_of(tmp_path, lines):
    (file := tmp_path / "keys").write_text(lines)
    return ApiKeys(read_keys_with_terms([], file, "--api-key")).identify("Bearer key")


@pytest.mark.parametrize("lines", ["key name=a", "key max_priority=0", "key\nkey weight=1"])
def test_only_a_key_with_no_terms_speaks_for_others(tmp_path, lines):
    request = EngineRequest(sender=Sender(id="other", weight=100, max_priority=5))
    assert read_claim(request, caller_of(tmp_path, "key")).weight == 100
    with pytest.raises(FieldError, match="cannot speak for other callers"):
        read_claim(request, caller_of(tmp_path, lines))


def test_a_negative_limit_is_the_default_priority_and_refuses_zero(tmp_path):
    caller, request = caller_of(tmp_path, "key max_priority=-1"), EngineRequest()
    assert read_claim(request, caller).priority == -1
    request.config.priority = 0
    with pytest.raises(FieldError, match="at most -1"):
        read_claim(request, caller)


@pytest.mark.parametrize("form", SAVED_AS)
def test_terms_are_read_however_the_file_was_saved(tmp_path, form):
    (file := tmp_path / "keys").write_bytes(SAVED_AS[form](KEYS))
    assert read_keys_with_terms([], file, "--api-key") == {
        "plain": Terms(),
        "bulk": Terms("bulk"),
        "urgent": Terms("chat", 2.5, 3),
        "slow": Terms("nightly", 1.0, -1, 2),
    }


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("secret secret2", "is not one API key"),
        ("secret weight=nan", "weight must be a number"),
        ("secret weight=1 weight=2", "at most once"),
        ("secret max_priority=1.5", "max_priority must be an integer"),
        ("secret requests_per_minute=0", "requests_per_minute must be"),
        ('secret name="a"', "name must be"),
        ("ok weight=2", "repeats a key"),
    ],
)
def test_bad_terms_are_named_and_no_key_is_quoted(tmp_path, line, problem):
    (file := tmp_path / "keys").write_text(f"ok\n{line}\n")
    with pytest.raises(StartupError, match=f"line 2 of .*{problem}") as caught:
        read_keys_with_terms([], file, "--api-key")
    assert "secret" not in str(caught.value).replace(str(file), "")
