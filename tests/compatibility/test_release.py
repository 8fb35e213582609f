"""What worked with the release works today. `record.py` made the files in its folder: never edit them."""

import gzip
import json
from pathlib import Path

import pytest

from tandem.v1.inputs_pb2 import ProcessorInputs
from tandem_client import Client, TandemError
from tandem_client.loadtest import Report, render_page
from tests.compatibility import samples, surface

RELEASE = Path(__file__).with_name("0.1.0")
SEQUENCE = "engine_service.api.Sequence"


def released(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def assert_kept(promised, today):
    assert promised
    broken = surface.broken_promises(promised, today)
    assert not broken, "\n".join(broken)


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return lambda name: samples.with_tokenizer(tiny(name), RELEASE / "tokenizer.json", tmp_path_factory.mktemp(name))


@pytest.fixture(scope="module")
def server(checkpoint):
    with samples.serve(checkpoint("llama")) as started:
        yield started


def test_the_schema():
    assert_kept(released("schema"), surface.schema())


def test_public_names_and_their_parameters():
    promised = released("python")
    # These are the scheduler's, and no plugin's: they manage a sequence's blocks, and change with the cache's layout.
    del promised[f"{SEQUENCE}.reserve"], promised[f"{SEQUENCE}.advance"]
    promised[SEQUENCE].remove("has blocks")
    assert_kept(promised, surface.python_names())


def test_commands_flags_and_variables():
    assert_kept(released("commands"), surface.commands())


def test_routes_and_metrics(server):
    assert_kept(released("routes"), surface.routes(server))
    assert_kept(released("metrics"), surface.metrics(server.metrics_url))


def test_the_client_accepts_every_keyword_that_it_declared(server):
    def is_unknown(keyword):
        """Any other complaint is about the value, which cannot suit every keyword."""
        try:
            client.generate("the fox", **{"max_new_tokens": 1, keyword: 1})
        except (TypeError, ValueError, TandemError) as error:
            return "is not an option" in str(error) or "cannot be served" in str(error)
        return False

    keywords = [trait.removeprefix("takes ") for trait in released("python")["tandem_client.Options"]]
    with Client(server) as client:
        assert list(filter(is_unknown, [*keywords, "never_released"])) == ["never_released"]


def assert_stored_inputs_are_served(server, prompts):
    with Client(server) as client:
        for kind, arguments in prompts.items():
            stored = ProcessorInputs.FromString(gzip.decompress((RELEASE / f"inputs-{kind}.pb.gz").read_bytes()))
            assert stored.fingerprint
            old = client.generate(stored, max_new_tokens=4, logprobs=0)
            new = client.generate(**arguments, max_new_tokens=4, logprobs=0)
            assert (old.token_ids, old.usage.prompt_tokens) == (new.token_ids, new.usage.prompt_tokens), kind
            scores = [[entry.logprob for entry in result.logprobs] for result in (old, new)]
            # Audio features are rounded as the processor that computed them rounds.
            assert scores[0] == pytest.approx(scores[1], abs=1e-3), kind


def test_stored_inputs_of_a_decoder(server):
    assert_stored_inputs_are_served(server, samples.PROMPTS["llama"])


def test_stored_inputs_of_an_encoder_decoder(checkpoint):
    with samples.serve(checkpoint("t5")) as server:
        assert_stored_inputs_are_served(server, samples.PROMPTS["t5"])


@pytest.mark.parametrize("model", [name for name in samples.PROMPTS if name not in samples.TINY])
def test_stored_inputs_with_media(model):
    with samples.serve(model) as server:
        assert_stored_inputs_are_served(server, samples.PROMPTS[model])


def holds(today, stored):
    """Whether `today` has all of `stored`, with or without more fields."""
    if isinstance(stored, dict):
        return all(name in today and holds(today[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(today) == len(stored) and all(map(holds, today, stored))
    return today == stored


def test_a_stored_load_test_opens():
    stored = released("loadtest")
    report = Report.from_json(json.dumps(stored))
    assert (stored.pop("version"), report.main.completed) == (1, 3)
    assert holds(json.loads(report.to_json()), stored)
    assert "<svg" in render_page(report)
