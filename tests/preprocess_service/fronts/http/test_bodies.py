"""Bodies that are very large, or very slow."""

import asyncio
import json
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import test_utils, web
from pydantic import ValidationError

from preprocess_service.fronts.http import front, parsing
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.security.keys import Caller
from tandem.serving.admission import Admission
from tandem.settings.listen import ListenSettings
from tandem.values import shown
from tests.preprocess_service.scripted_engine import answer_ok
from tests.support.agents import call

IDS = [300, 301, 302] * 100


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.setattr(parsing, "MOST_OF_A_KIND", 50)
    return lambda body: parsing.parse_json((body if isinstance(body, str) else json.dumps(body, indent=1)).encode())


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": IDS, "stop": ["[1,2,", '"[3, 4,\\'], "top_p": 0.5, "eos_token_id": [1, -2, 3.0]},
        {"input": ["a", IDS, [], IDS]},
        {"tokens": IDS},
        {"prompt": json.dumps(IDS)},
    ],
)
def test_any_number_of_ids_is_read_as_it_was_written(parse, body):
    assert parse(body) == body


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"prompt": [0.5] * 60}, "50 values, besides"),
        ({"prompt": [None, *IDS]}, "50 values, besides"),
        ({"prompt": IDS, "suppress_tokens": IDS}, "50 values, besides"),
        ({"tools": {"prompt": IDS}}, "50 values, besides"),
        ({"prompt": [[1]] * 60}, "50 strings, arrays"),
        ({"prompt": list(range(60))}, "50 different numbers"),
        ({"prompt": IDS, "top_p": float("nan")}, "not valid JSON"),
        ({"prompt": IDS, "stop": "\ud800"}, "not valid JSON"),
        (json.dumps({"prompt": IDS}).replace("301,", "301,,"), "not valid JSON"),
    ],
    ids=range(9),
)
def test_nothing_else_may_be_so_many(parse, body, problem):
    with pytest.raises(FieldError, match=problem):
        parse(body)


@pytest.mark.parametrize("value", ["a'b" * 500, list(range(500)), [["é"] * 500], 10**400, None], ids=range(5))
def test_a_message_shows_the_beginning_of_a_value(value):
    assert shown(value) == repr(value)[:80]


MANY = {f"a{number}": number for number in range(1000)}


@pytest.mark.parametrize(
    ("given", "place"), [(MANY, ("a0",)), ({"text": MANY}, ("text", "a0")), ({"metadata": MANY}, ("metadata",))]
)
def test_many_wrong_fields_make_one_fault(given, place):
    with pytest.raises(ValidationError) as caught:
        ResponseBody.model_validate(given | {"input": "a"})
    assert [fault["loc"] for fault in caught.value.errors()] == [place]


def test_spaces_in_base64_take_no_room():
    translation, encoded = Translation(), "YW Jj\r\n" * 100_000
    message = translation.add_message("user")
    tracemalloc.start()
    try:
        translation.add_media(encoded, "image")
        assert tracemalloc.get_traced_memory()[1] < 4 * len(encoded)
    finally:
        tracemalloc.stop()
    assert message.parts[0].media.data == b"abc" * 100_000


def test_long_salts_are_shortened_and_still_differ(puppet):
    for ending in "aab":
        assert call(puppet, "/v1/completions", {"prompt": "a", "cache_salt": "s" * 5000 + ending}).status == 200
    first, same, other = (puppet.engine.next().request.inputs.decoder_only.cache_salt for _ in range(3))
    assert first == same != other and len(first) == 64


def test_prompts_that_wait_their_turn_are_charged(puppet):
    """The server holds 64 MB. So much of shared options lets one prompt run at a time."""
    puppet.engine.script, half = None, "a" * 33 * 2**20
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(call, puppet, "/v1/completions", {"prompt": ["a", half], "stop": "a" * 3 * 2**20})
        first = puppet.engine.next()
        status = call(puppet, "/v1/completions", {"prompt": half}).status
        answer_ok(first)
    assert (status, batch.result().status) == (429, 400)


def test_ids_may_be_quoted_or_have_a_point(puppet):
    assert call(puppet, "/v1/completions", {"prompt": [5, "6", 7.0]}).status == 200
    assert puppet.engine.next().request.inputs.decoder_only.prompt_token_ids == [5, 6, 7]
    for wrong in (True, 0.5, None, "a", [5], 2**31, -1):
        assert call(puppet, "/v1/completions", {"prompt": [5, wrong]}).json["error"]["param"] == "prompt"


@pytest.mark.parametrize(
    ("size", "pause", "expected", "problem"),
    [(1, 0.02, 408, "bytes of it came in"), (1, 30, 408, "nothing more of it came"), (2000, 30, 413, "size 1000")],
)
def test_an_upload_that_trickles_stops_or_overflows_loses_its_place(monkeypatch, size, pause, expected, problem):
    monkeypatch.setattr(front, "_UPLOAD_SILENCE_SECONDS", 0.5 if pause > 1 else 2)
    server = SimpleNamespace(listen=ListenSettings(), admission=Admission(1, 1))
    server.observer = SimpleNamespace(results=Counter())
    reader = front.Front(SimpleNamespace(server=server), None)

    async def handle(request):
        await reader.read_json(request, Caller(), None, None)

    async def body():
        while True:
            yield b" " * size
            await asyncio.sleep(pause)

    async def main():
        (application := web.Application(client_max_size=1000)).router.add_post("/", handle)
        async with test_utils.TestServer(application) as served, aiohttp.ClientSession() as session:
            answer = await session.post(served.make_url("/"), data=body())
            return answer.status, await answer.text()

    status, text = asyncio.run(main())
    assert status == expected and problem in text
    assert server.admission.requests == 0
