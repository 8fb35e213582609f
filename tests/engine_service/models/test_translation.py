import json
import shutil

import pytest

from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.family_checks import check_bits, check_every_mode, check_tokens
from tests.support.shapes.experts import read_checkpoint, write_checkpoint
from tests.support.shapes.translation import SHAPES

FAMILIES = ["mt5", "mbart", "m2m-100", "pegasus"]


@pytest.mark.parametrize("name", SHAPES)
def test_tokens(tiny, name):
    check_tokens(tiny(name), name)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "m2m-100")) for name in FAMILIES]
)
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_bits(tiny, name):
    check_bits(tiny(name))


def test_a_tied_table_is_read_under_any_of_its_names(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny("mt5"))
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    check_tokens(write_checkpoint(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("values", "reason"),
    [({"is_encoder_decoder": False}, "without the encoder"), ({"max_position_embeddings": 300}, "encoder's positions")],
)
def test_a_configuration_that_does_not_fit_is_refused(tiny, tmp_path, values, reason):
    path = shutil.copytree(tiny("mbart"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    with pytest.raises(StartupError, match=reason), start_engine(path.parent):
        pass
