"""Each of transformers' generative model types gives the answers of generate(), or is refused with a reason."""

import pytest

from tests.sweep.shrinking import MODEL_TYPES
from tests.sweep.table import read_table
from tests.sweep.trial import FAULT, try_type

# Sinks, with values narrower than keys; a window that only the configuration states; and two kinds of refusal.
QUICK = ("mimo_v2_flash", "moshi", "roberta", "dia")


@pytest.mark.parametrize(
    "model_type", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in MODEL_TYPES]
)
def test_the_outcome_is_the_one_in_the_docs(model_type):
    verdict = try_type(model_type)
    assert verdict.outcome != FAULT, verdict.detail
    assert verdict.outcome == read_table().get(model_type), f"run python -m tests.sweep {model_type}"


def test_the_docs_list_no_other_type():
    assert sorted(read_table()) == MODEL_TYPES, "run python -m tests.sweep"
