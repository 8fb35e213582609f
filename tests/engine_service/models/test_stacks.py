import pytest

from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.shapes.experts import read_checkpoint, write_checkpoint


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("qwen3-moe", {"is_causal": False}, r"looks ahead \(is_causal\)"),
        ("gpt2", {"is_causal": False}, r"looks ahead \(is_causal\)"),
        ("mixtral", {"sliding_window": -3}, "sliding_window cannot be -3"),
    ],
)
def test_a_mask_that_no_decoder_has_is_refused(tiny, tmp_path, name, values, reason):
    config, tensors = read_checkpoint(tiny(name))
    with pytest.raises(StartupError, match=reason), start_engine(write_checkpoint(tmp_path, config | values, tensors)):
        pass
