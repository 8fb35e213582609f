import numpy as np
import pytest
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from engine_service.speech.alignment import align, join_words


@pytest.mark.parametrize("seed", range(30))
def test_the_path_is_that_of_transformers(seed):
    rng = np.random.default_rng(seed)
    shape, width = (rng.integers(1, 4), rng.integers(2, 12), rng.integers(1, 40)), int(rng.choice([1, 3, 7]))
    weights = torch.tensor(rng.random(shape), dtype=torch.float32)
    if seed % 3 == 0:
        # Columns of two zeros and two ones are standardized exactly, so that many paths tie.
        weights = torch.tensor(rng.permuted(np.resize([0, 1], (shape[2], 4)), axis=1).T[None], dtype=torch.float32)
    elif shape[1] == 2:
        # Two rows tie everywhere but for rounding.
        weights = torch.cat([weights, weights[:, :1] ** 2], dim=1)
    standard = (weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True, unbiased=False)
    tokens, rows = _dynamic_time_warping(-_median_filter(standard, width).mean(0).double().numpy())
    assert align(list(weights.numpy()), width) == rows[np.diff(tokens, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(
    ("language", "pieces", "expected"),
    [
        (
            "en",
            [b" A", b" well", b"-", b"known", b" (", b"one", b")."],
            [(" A", 0, 1), (" well-known", 1, 4), (" (one).", 4, 7)],
        ),
        ("fr", [b" \xc3", b"\xa9t\xc3", b"\xa9", b" ", b"5"], [(" été", 0, 3), (" 5", 3, 5)]),
        ("zh", [b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode()], [("你", 0, 2), ("好。", 2, 4)]),
    ],
)
def test_words(language, pieces, expected):
    words = join_words(((piece, at, at + 1) for at, piece in enumerate(pieces)), language)
    assert [(word.text, word.start_seconds, word.end_seconds) for word in words] == expected
