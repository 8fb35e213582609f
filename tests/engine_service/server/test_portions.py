import asyncio
from unittest.mock import Mock

from engine_service.loop.task import Report
from engine_service.output.stream import Delta, FinishReason, Logprobs
from engine_service.server.portions import PORTION_BYTES, first_portion
from engine_service.server.responses import estimate_bytes
from engine_service.server.session import Session, Submission
from tandem.v1.generation_pb2 import GenerateRequest
from tests.production import cluster
from tests.production.calls import stub


def test_very_many_logprobs_come_in_portions_and_none_is_lost(tiny):
    folder, length = tiny("llama"), 140
    config = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": length, "min_new_tokens": length}
    many, few = (
        GenerateRequest(prompt={"text": "the fox"}, config=config, output={"logprobs": count}) for count in (100, 1)
    )
    with cluster.engine(folder) as engine, cluster.front(folder, engine) as front:
        found, expected = stub(front).Generate(many, timeout=120), stub(front).Generate(few, timeout=120)
    assert found.usage.generated_tokens == 4 * length
    for output in found.outputs:
        for entry in output.logprobs:
            assert len(entry.top) == 100
            del entry.top[1:]
    assert found.outputs == expected.outputs


def test_a_large_report_is_cut_and_ends_with_its_summary():
    entries = [Logprobs(token, 0.0, [(0, 0.0)] * 100) for token in range(1000)]
    delta = Delta(0, list(range(1000)), b"text", entries, FinishReason.LENGTH)
    rest, portions = [Report(None, [delta], entries, summary="last")], []
    while rest:
        portion, rest = first_portion(rest)
        portions.append(portion)
        assert sum(map(estimate_bytes, portion)) < 2 * PORTION_BYTES
    *parts, last = (report for portion in portions for report in portion)
    deltas = [each for part in parts for each in part.deltas]
    assert last.summary == "last"
    assert [each for part in parts for each in part.prompt_logprobs] == entries
    assert [pair for each in deltas for pair in zip(each.tokens, each.logprobs, strict=True)] == list(
        enumerate(entries)
    )
    assert [(each.text, each.finish_reason) for each in deltas[-2:]] == [(b"", None), (b"text", FinishReason.LENGTH)]


def test_a_token_does_not_wait_for_the_logprobs_of_a_whole_batch():
    shared = Mock(pieces=[b"a"])
    shared.server.listen.max_unread_megabytes = 128
    session, scored = Session(shared, Mock()), [Logprobs(0, 0.0, [(0, 0.0)] * 100)] * 200
    for handle in range(9):
        submission = session.running[handle] = Submission(session, handle, "", 0, Mock())
        session.report(Report(submission, [], scored) if handle < 8 else Report(submission, [Delta(0, [0])], []))

    async def handles():
        return [
            [update.handle for update in (await session.take()).updates] for _ in iter(session.changed.is_set, False)
        ]

    assert asyncio.run(handles()) == [[0, 1, 8], [2, 3], [4, 5], [6, 7]]
