"""Whisper's timestamp tokens: which may come next, and how they cut a window into segments."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

SECONDS_A_FRAME = 0.01
# A timestamp token counts rows of the encoder.
FRAMES_A_ROW = 2


@dataclass(frozen=True)
class TimestampRules:
    """A logits processor: timestamps open and close each segment, and never go back."""

    prompt_length: int
    end_of_text: int
    no_timestamps: int
    latest_first: int | None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        first = self.no_timestamps + 1
        scores[:, self.no_timestamps] = -torch.inf
        for row, tokens in zip(scores, input_ids[:, self.prompt_length :].tolist(), strict=True):
            if not tokens:
                row[:first] = -torch.inf
                if self.latest_first is not None:
                    row[first + self.latest_first + 1 :] = -torch.inf
                continue
            has_just_closed = len(tokens) > 1 and tokens[-1] >= first and tokens[-2] < first
            if has_just_closed:
                row[: self.end_of_text] = -torch.inf
            elif tokens[-1] >= first:
                row[first:] = -torch.inf
            latest = next((token for token in reversed(tokens) if token >= first), first - 1)
            # The next segment may open where the last one closed; otherwise time must pass.
            earliest = latest if has_just_closed else latest + 1
            row[first:earliest] = -torch.inf
        logprobs = scores.log_softmax(-1)
        timestamp_is_due = logprobs[:, first:].logsumexp(-1) > logprobs[:, :first].amax(-1)
        scores[:, :first].masked_fill_(timestamp_is_due[:, None], -torch.inf)
        return scores


class Cut(NamedTuple):
    # Which of the window's tokens.
    first: int
    end: int
    start_frame: int
    end_frame: int


class Split(NamedTuple):
    cuts: list[Cut]
    covered_frames: int


def split_segments(tokens: list[int], first_timestamp: int, frames: int, *, keep_rest: bool) -> Split:
    """Cuts a window's tokens into segments.

    Unless `keep_rest`, a last segment that the window cut off is left out, for the next window to decode whole.
    """

    def frame(at: int) -> int:
        return (tokens[at] - first_timestamp) * FRAMES_A_ROW

    stamped = [token >= first_timestamp for token in tokens]
    # Two timestamps in a row close one segment and open the next.
    ends = [at for at in range(1, len(tokens)) if stamped[at - 1] and stamped[at]]
    if not ends:
        last_stamp = next((frame(at) for at in reversed(range(len(tokens))) if stamped[at]), 0)
        in_whole_rows = frames - frames % FRAMES_A_ROW
        return Split([Cut(0, len(tokens), 0, last_stamp or in_whole_rows)], frames)
    cuts = [Cut(start, end, frame(start), frame(end - 1)) for start, end in pairwise([0, *ends])]
    rest = ends[-1]
    is_closed = stamped[-2:] == [False, True]
    if is_closed or keep_rest:
        cuts.append(Cut(rest, len(tokens), frame(rest), frame(-1) if is_closed else frames))
        return Split(cuts, frames)
    # transformers keeps the timestamp that opened the dropped segment.
    cuts[-1] = cuts[-1]._replace(end=rest + 1)
    return Split(cuts, cuts[-1].end_frame)
