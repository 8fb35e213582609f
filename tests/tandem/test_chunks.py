"""However an answer is cut into chunks, merging them gives it back."""

import random
from itertools import pairwise

from tandem.chunks import ChunkMerger, merge_chunks
from tandem.v1.outputs_pb2 import GenerateResponse, Output

ENDING = {"finish_reason": "FINISH_REASON_EOS", "score": 0.0}
SUMMARY = {"usage": {"generated_tokens": 27}, "mode": "DECODING_MODE_SAMPLE", "config": {"stop_strings": {}}}


def part(index, start, end):
    """Tokens `start` to `end` of an output of nine."""
    return Output(
        index=index,
        text="aé日bcdefg"[start:end],
        text_bytes=b"\xe6\x97\xa5uvwxyz"[start:end],
        token_ids=range(start, end),
        logprobs=[{"token": {"id": at}} for at in range(start, end)],
        segments=[{"text": str(at)} for at in range(start, end)],
        tool_calls=[{"name": str(at)} for at in range(start, end)],
        language="en" if start == 0 else "",
        **(ENDING if end == 9 else {}),
    )


def random_chunks(rng):
    chunks = [GenerateResponse(request_id="r", prompt_logprobs=[{"token": {"id": at}}]) for at in range(6)]
    for index in rng.sample(range(3), 3):
        cuts = [0, *sorted(rng.sample(range(1, 9), rng.randrange(6))), 9]
        for at, (start, end) in zip(sorted(rng.sample(range(6), len(cuts) - 1)), pairwise(cuts), strict=True):
            chunks[at].outputs.append(part(index, start, end))
    chunks[-1].MergeFrom(GenerateResponse(**SUMMARY))
    return chunks


def test_merging_gives_the_whole_answer():
    outputs, scored = [part(index, 0, 9) for index in range(3)], [{"token": {"id": at}} for at in range(6)]
    whole = GenerateResponse(request_id="r", outputs=outputs, prompt_logprobs=scored, **SUMMARY)
    rng = random.Random(0)
    for _ in range(100):
        chunks = random_chunks(rng)
        assert merge_chunks(chunks) == whole
        # In two stages, as when an engine merges some steps and a client merges the rest.
        merger, cut = ChunkMerger(chunks[0]), rng.randrange(1, 7)
        for chunk in chunks[1:cut]:
            merger.add(chunk)
        assert merge_chunks([merger.finish(), *chunks[cut:]]) == whole
