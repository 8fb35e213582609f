"""Whatever ends a run, the next one loses nothing and doubles nothing."""

import itertools
import resource
import signal
import threading

import pytest
from grpc import StatusCode

from tandem.errors import FieldError, RequestError, overloaded
from tests.support.services import wait_until


def prompts(count):
    return [{"prompt": f"p{number}"} for number in range(1, count + 1)]


def answers(count):
    return {number: f"P{number}" for number in range(1, count + 1)}


def hold(job, *texts):
    job.react = lambda request: request.prompt.text in texts and job.server.released.wait(60)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_rerun_does_only_what_is_missing(job, number, status):
    job.write(*prompts(40))
    hold(job, "p3", "p17")
    with job.process() as process:
        wait_until(lambda: job.count() == 38)
        assert "Another `tandem batch` is writing" in job.run(status=1)
        process.send_signal(number)
        assert process.wait() == status
        assert "Traceback" not in process.stderr.read()
    hold(job)
    assert "38 answered, 0 failed, 2 missing" in job.run()
    assert (job.sent, job.texts()) == (["p17", "p3"], answers(40))


def test_an_output_that_is_cut_short(job):
    job.write({"prompt": "p1"}, {"id": "x", "prompt": "p2"})
    job.run("--concurrency", 1)
    whole = job.output.read_bytes()
    first = whole.index(b"\n")
    for size in (0, 1, 5, 30, first - 1, first, first + 1, first + 4, first + 40, len(whole) - 2, len(whole) - 1):
        for zeros in (b"", b"\0" * 9):
            job.output.write_bytes(whole[:size] + zeros)
            job.run("--concurrency", 1)
            assert job.output.read_bytes() == whole
            assert zeros or len(job.sent) == (size < first) + (size < len(whole) - 1)


def test_a_full_disk_stops_the_run_and_loses_nothing(job):
    job.write(*prompts(40))
    hold(job, "p1")
    with job.process("--concurrency", 1) as process:
        wait_until(lambda: job.requests)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        job.server.released.set()
        assert process.wait() == 1
        assert process.stderr.read() == f"Error: {job.output}: File too large\n"
    kept = job.count()
    job.run()
    assert (len(job.sent), job.texts()) == (40 - kept, answers(40))


def test_lines_may_be_mended_added_and_moved(job):
    a, b, c = ({"id": text, "prompt": text} for text in "abc")
    job.write(a, b'{"id": "b", "prom', c | {"top_k": "x"})
    job.run(status=3)
    job.output.chmod(0o600)
    job.write({"id": "new", "prompt": "new"}, c, b, a)
    job.run()
    assert (job.sent, job.texts()) == (["b", "c", "new"], {"a": "A", "b": "B", "c": "C", "new": "NEW"})
    assert job.output.stat().st_mode & 0o777 == 0o600
    assert sorted(job.output.parent.iterdir()) == [job.source, job.output]


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ([{"prompt": "p1"}, {"prompt": "other"}], [], "line 2, or a flag, has changed"),
        ([{"prompt": "p0"}, *prompts(2)], [], "line 1, or a flag, has changed"),
        (prompts(1), [], "answers line 2, which the input does not have"),
        (prompts(3), ["--seed", 1], "or a flag, has changed"),
        (prompts(3), ["--chat"], "or a flag, has changed"),
        (prompts(3), [], "are from mock, and this server has another"),
    ],
)
def test_answers_to_something_else_are_not_added_to(job, lines, flags, cause):
    job.write(*prompts(2))
    job.run()
    before = job.output.read_bytes() + b'{"line": 3, "te'
    job.output.write_bytes(before)
    job.write(*lines)
    job.server.model = "another"
    assert cause in job.run(*flags, status=1)
    assert (job.sent, job.output.read_bytes()) == ([], before)


@pytest.mark.parametrize("content", [b"my notes", b"my\nnotes\n", b'{"id": 1, "prompt": "a"}', b"[]\n", b'{"id": \n'])
def test_another_file_is_never_written_over(job, content):
    job.write(*prompts(1))
    job.output.write_bytes(content)
    assert "Line 1 of" in job.run(status=1)
    assert job.output.read_bytes() == content
    job.output = job.source
    assert "the same file" in job.run(status=1)


def test_an_output_that_an_editor_saved(job):
    job.write(*prompts(2))
    job.run()
    lines = job.output.read_text().splitlines()
    job.output.write_text("\r\n\r\n".join(lines), "utf-8-sig")
    assert "Nothing is missing" in job.run()
    job.output.write_text("\n".join(lines * 2))
    assert "a second result" in job.run(status=1)
    for joined in ("\r".join(lines).encode(), "".join(lines).encode()):
        job.output.write_bytes(joined)
        assert "Line 1 of" in job.run(status=1)
        assert job.output.read_bytes() == joined


def test_failures_stand_until_a_retry_is_asked_for(job):
    job.write(*prompts(3))
    hold(job, "p2")
    job.run("--timeout", 2, status=3)
    assert job.results()[2]["error"]["code"] == "DEADLINE_EXCEEDED"
    hold(job)
    job.run(status=3)
    assert job.sent == []
    job.run("--retry-failed")
    assert (job.sent, job.texts()) == (["p2"], answers(3))


def test_an_input_that_is_edited_during_the_run(job):
    job.write(*prompts(3))
    job.react = lambda request: job.source.write_text("")
    job.run("--concurrency", 1)
    assert job.texts() == answers(3)


def test_a_full_server_is_waited_for(job):
    turns = itertools.count()

    def refuse_at_first(request):
        if next(turns) < 10:
            raise overloaded("full")

    job.react = refuse_at_first
    job.write(*prompts(10))
    job.run("--wait-seconds", 0)
    assert (len(job.sent), job.texts()) == (20, answers(10))


def test_no_more_than_the_concurrency_is_in_flight(job):
    together, inside, most = threading.Barrier(3, timeout=30), set(), []

    def meet(request):
        inside.add(request.prompt.text)
        most.append(len(inside))
        together.wait()
        inside.remove(request.prompt.text)

    job.react = meet
    job.write(*prompts(12))
    job.run("--concurrency", 3)
    assert max(most) == 3


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_server_that_goes_away(job, comes_back):
    job.write(*prompts(20))
    hold(job, "p5", "p6")
    with job.process("--concurrency", 2, "--wait-seconds", 60 if comes_back else 0.5) as process:
        wait_until(lambda: len(job.sent) == 6)
        job.server.stop()
        hold(job)
        if not comes_back:
            assert process.wait() == 1
            assert "has been away" in process.stderr.read()
            assert job.texts() == answers(4)
            assert "Cannot use a server" in job.run(status=1)
        job.server.start()
        assert process.wait() == (0 if comes_back else 1)
    job.run()
    assert job.texts() == answers(20)


@pytest.mark.parametrize(
    "error", [RequestError(StatusCode.UNAUTHENTICATED, "no"), FieldError("model", "is gone", StatusCode.NOT_FOUND)]
)
def test_a_fault_that_every_line_would_meet_fails_none(job, error):
    def refuse(request):
        raise error

    job.react = refuse
    job.write(*prompts(3))
    for flags in ([], ["--model", "german"]):
        assert "The server has changed" in job.run(*flags, status=1)
    assert not job.count()
