import random

import pytest

from engine_service.loop.task import Report
from engine_service.output.stream import Delta, FinishReason, Logprobs, Segment
from engine_service.server.responses import add_reports
from tandem.chunks import merge_chunks
from tandem.v1.outputs_pb2 import GenerateResponse

PIECES = [bytes([byte]) for byte in range(256)]
SCORED = [Logprobs(7, -0.5, [(8, -1.0)])]
EXTRAS = [{"logprobs": SCORED}, {"language": "en"}, {"segments": [Segment(0, 1, "a")]}]
EXTRAS += [{"finish_reason": FinishReason.EOS, "score": -2.0}, *[{}] * 12]


def draw_report(rng):
    def delta(index):
        tokens = rng.choices(range(256), k=rng.randrange(3))
        return Delta(index, tokens, bytes(tokens), **rng.choice(EXTRAS))

    indices = rng.choice([[0]] * 6 + [[1], [0, 1], []])
    return Report(None, [delta(index) for index in indices], SCORED if rng.random() < 0.1 else [])


def written(reports):
    response = GenerateResponse()
    add_reports(response, reports, PIECES)
    return response


@pytest.mark.parametrize("seed", range(3))
def test_steps_in_one_message_say_what_a_message_for_each_would(seed):
    rng = random.Random(seed)
    for _ in range(100):
        reports = [draw_report(rng) for _ in range(rng.randrange(1, 12))]
        together = written(reports)
        together.outputs.sort(key=lambda output: output.index)
        assert together == merge_chunks(written([report]) for report in reports)
