"""Whisper's timestamp tokens: which may come next, and how they cut a window into segments."""

from dataclasses import dataclass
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
            closes = len(tokens) > 1 and tokens[-1] >= first > tokens[-2]
            if closes:
                row[: self.end_of_text] = -torch.inf
            elif tokens[-1] >= first:
                row[first:] = -torch.inf
            latest = next((token for token in reversed(tokens) if token >= first), first - 1)
            # The next segment may open where the last one closed; otherwise time must pass.
            row[first : latest + (not closes)] = -torch.inf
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


def split_segments(tokens: list[int], first_timestamp: int, frames: int, *, keep_rest: bool) -> tuple[list[Cut], int]:
    """Returns a window's segments and the frames that they cover.

    Unless `keep_rest`, a last segment that the window cut off is left out, for the next window to decode whole.
    """

    def frame(at: int) -> int:
        return (tokens[at] - first_timestamp) * FRAMES_A_ROW

    stamped = [token >= first_timestamp for token in tokens]
    ends = [at for at in range(1, len(tokens)) if stamped[at - 1] and stamped[at]]
    if not ends:
        last = next((frame(at) for at in reversed(range(len(tokens))) if stamped[at]), 0)
        return [Cut(0, len(tokens), 0, last or frames // FRAMES_A_ROW * FRAMES_A_ROW)], frames
    starts = [0, *ends]
    cuts = [Cut(start, end, frame(start), frame(end - 1)) for start, end in zip(starts, ends, strict=False)]
    is_closed = stamped[-2:] == [False, True]
    if is_closed or keep_rest:
        return [*cuts, Cut(ends[-1], len(tokens), frame(ends[-1]), frame(-1) if is_closed else frames)], frames
    # transformers keeps the timestamp that opened the dropped segment.
    return [*cuts[:-1], cuts[-1]._replace(end=ends[-1] + 1)], cuts[-1].end_frame
