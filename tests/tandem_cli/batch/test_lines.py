"""What each kind of line is answered with."""

import json
import os
import pty
from contextlib import suppress

import psutil
import pytest

from tandem.errors import FieldError
from tandem_client import Client
from tests.support import services
from tests.support.adapters import AdaptedOracle, save_adapter
from tests.support.oracle import Oracle


def test_results_are_those_of_the_client(job, pair):
    lines = [
        {"id": "beams", "prompt": "the fox ", "num_beams": 3, "num_return_sequences": 2},
        {"id": 7, "prompt": "a", "do_sample": True, "seed": 1, "logprobs": 1, "max_new_tokens": 2},
        {"input_ids": [5, 6, 7]},
        {"prompt": "a", "top_p": 7, "do_sample": True},
    ]
    job.write(*lines)
    job.connection = ["--target", pair]
    assert "3 answered, 1 failed" in job.run("--max-new-tokens", 4, status=3)
    results = job.results()
    with Client(pair) as client:
        for name, line in zip(["beams", 7, 3], lines, strict=False):
            line.pop("id", None)
            expected, result = client.generate(**{"max_new_tokens": 4} | line), results[name]
            assert (result["text"], result["finish_reason"]) == (expected.text, expected.finish_reason)
            outputs = result.get("outputs", [result])
            assert [each["token_ids"] for each in outputs] == [each.token_ids for each in expected.outputs]
            assert [each["logprob"] for each in result.get("logprobs", [])] == [e.logprob for e in expected.logprobs]
            assert result["usage"]["generated_tokens"] == expected.usage.generated_tokens
    assert results[4]["error"]["field"] == "config.top_p"


BAD_LINES = {
    b'{"prompt": "cut': "not JSON",
    b'{"prompt": "a", "seed":': "not JSON",
    b'{"prompt": "\xff"}': "not text",
    b'{"prompt": "\\ud800"}': "surrogate",
    b"[" * 100_000: "not JSON",
    b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}": "not JSON",
    b"[1, 2]": "JSON object",
    b"null": "JSON object",
    b"{}": 'needs a "prompt"',
    b'{"text": "a"}': 'needs a "prompt"',
    b'{"prompt": ""}': "empty prompt",
    b'{"prompt": "a", "Prompt": "b"}': "two fields",
    b'{"prompt": "a", "messages": []}': "one of",
    b'{"prompt": "a", "temprature": 1}': "did you mean temperature",
    b'{"prompt": "a", "max_tokens": 1}': "did you mean max_new_tokens",
    b'{"prompt": "a", "streamer": 1}': "cannot be served",
    b'{"prompt": "a", "top_k": "many"}': "top_k",
    b'{"prompt": "a", "timeout": 1}': "max_time",
    b'{"prompt": "a", "images": ["no-such.png"]}': "no-such.png",
    b'{"prompt": "a", "id": [1]}': "text or an integer",
    b'{"prompt": "a", "id": "first"}': "Line 1 has the same id 'first'",
    b'{"conversations": [{"from": "me"}]}': "'me'",
}


def test_a_bad_line_fails_alone(job):
    job.write({"id": "first", "prompt": "é"}, *BAD_LINES, '{"prompt": "ü"}'.encode())
    job.run(status=3)
    results = job.results()
    assert (results.pop("first")["text"], results.pop(len(BAD_LINES) + 2)["text"]) == ("É", "Ü")
    for number, cause in enumerate(BAD_LINES.values(), 2):
        assert cause in results[number]["error"]["message"], number
    before = job.output.read_bytes()
    assert "Nothing is missing" in job.run(status=3)
    assert job.output.read_bytes() == before


def test_flags_are_defaults_and_a_model_passes_through(job):
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    job.write({"prompt": "a"}, {"messages": own, "model": "french", "top_k": 9})
    job.run("--system", "flag", "--model", "german", "--top-k", 3, "--concurrency", 1)
    assert job.texts() == {1: "FLAG|A", 2: "OWN|B"}
    assert [(each.model, each.config.top_k) for each in job.requests] == [("german", 3), ("french", 9)]
    assert job.results()[2]["model"] == "french"


def test_a_run_on_one_model_needs_no_other(job):
    job.server.is_first_down = True
    job.write({"prompt": "a"}, {"prompt": "b", "model": ""}, {"prompt": "c", "model": None})
    job.run("--model", "german")
    assert [each.model for each in job.requests] == ["german"] * 3


def test_integers_as_pandas_writes_them(job):
    job.write({"id": 7.0, "prompt": "a", "top_k": 5.0, "seed": None}, {"id": None, "prompt": "b", "top_k": 5.5})
    assert "failure of this run is line 2: top_k" in job.run(status=3)
    assert job.output.read_text().count('{"id": 7, ') == 1
    assert [each.config.top_k for each in job.requests] == [5]


def test_other_fields_are_copied_and_named(job):
    job.write({"Prompt": "a", "answer": float("nan"), "choices": ["x"], "source": "web"})
    assert "'answer', 'choices', 'source'" in job.run("--keep", "choices")
    assert job.results()[1]["extra"] == {"answer": None, "choices": ["x"], "source": "web"}
    assert not job.requests[0].config.HasField("constraint")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "a\r\n\r\nb", {1: "A", 3: "B"}),
        ("a.csv", 'Title\nid;prompt;task\nx;"a\nb";sum\n;;\n;c;\ny;;\n', {"x": "A\nB", 6: "C", "y": None}),
        ("a.json", '[{"prompt": "a"}, "b", {"id": "z", "prompt": "c"}]', {1: "A", 2: "B", "z": "C"}),
        ("a.json", json.dumps([{"conversations": [{"from": "human", "value": "a"}]}], indent=1), {1: "A"}),
        ("a.jsonl", '{"prompt": "a"}\ufeff{"prompt": "b"}\n\n{"prompt": "c"}', {1: "A", 2: "B", 3: "C"}),
    ],
)
def test_the_files_of_a_load_test(job, name, text, expected):
    job.source = job.source.with_name(name)
    job.source.write_text(text, "utf-16")
    for sent in (len(list(filter(None, expected.values()))), 0):
        job.run(status=3 if None in expected.values() else 0)
        assert (job.texts(), len(job.sent)) == (expected, sent)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--option", "temprature=1"], "did you mean temperature"),
        (["--model", "klingon"], "--model: is unknown"),
        (["--timeout", 0], "timeout must be"),
        (["--launch", "model"], "drop --target"),
        (["--launch-flag", "eager"], "needs --launch"),
        (["--target", "http://127.0.0.1/v1"], "gRPC"),
        (["--encoding", "nonsense"], "nonsense"),
    ],
)
def test_a_wrong_flag_is_one_error(job, flags, cause):
    job.write({"prompt": "a"})
    assert cause in job.run(*flags, status=1)
    assert not job.count()


def test_launch_serves_one_run(job, tiny, tmp_path):
    model, ids, lengths = tiny("llama"), [5, 6, 7], {"max_new_tokens": 8, "min_new_tokens": 8}
    adapter = save_adapter(model, tmp_path / "adapter")
    bare, adapted = (each.generate(ids, **lengths).tokens[0] for each in (Oracle(model), AdaptedOracle(model, adapter)))
    assert bare != adapted
    line = {"input_ids": ids} | lengths
    job.write(line, {"prompt": "a", "num_beams": 3}, line | {"model": str(model)})
    job.connection = ["--launch", model, "--model", "mine", f"--launch-flag=adapter=mine={adapter}"]
    flags = [f"--launch-flag={flag}" for flag in ("eager", "threads=1", "cache-tokens=512", "max-sequences=2")]
    before = set(psutil.Process().children(recursive=True))
    assert "is serving" in job.run(*flags, status=3)
    assert set(psutil.Process().children(recursive=True)) <= before
    assert [job.results()[number]["token_ids"] for number in (1, 3)] == [adapted, bare]
    assert "num_beams" in job.results()[2]["error"]["message"]
    assert "Starting" not in job.run(*flags, status=3)


def test_a_terminal_gets_a_bar_and_no_escape_codes_from_the_file(job):
    def refuse(request):
        raise FieldError("prompt", f"got {request.prompt.text}")

    job.react = refuse
    job.write({"prompt": "\x1b]0;title\x07[bold]"})
    ours, theirs = pty.openpty()
    shown = b""
    with job.process(stderr=theirs, env=services.environment({"TERM": "xterm"})), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    assert b"0/1" in shown
    assert rb"\x1b]0;title\x07[bold]" in shown
