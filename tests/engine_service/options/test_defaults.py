"""What the engine makes of a model's generation_config.json."""

import json

import pytest

from engine_service.options.defaults import generation_settings, model_defaults
from engine_service.options.options import Options
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError


def defaults(**settings):
    return model_defaults(settings, 100, has_encoder=False)


def test_values_are_read_in_the_forms_that_checkpoints_have():
    found = defaults(do_sample=1, top_k=-1, eos_token_id=2, stop_strings="a", sequence_bias=[[[3], 1]], seed=4)
    assert found == Options(do_sample=True, top_k=0, eos_token_id=(2,), stop_strings=("a",), sequence_bias=(((3,), 1),))


@pytest.mark.parametrize(("name", "value"), [("temperature", "warm"), ("num_beams", 1.5), ("top_p", 2)])
def test_a_value_that_means_nothing_is_refused_by_name(name, value):
    with pytest.raises(StartupError, match=name):
        defaults(**{name: value})


def test_settings_that_would_change_the_tokens_get_a_warning(caplog):
    defaults(token_healing=False, num_beam_groups=1, cache_implementation="hybrid", diversity_penalty=0.0)
    assert caplog.messages == []
    unserved = {"token_healing": True, "num_beam_groups": 2, "cache_implementation": "quantized"}
    defaults(**unserved)
    assert [name for name in unserved if name not in caplog.text] == []


def test_without_the_file_a_text_models_own_settings_count(tmp_path):
    from transformers import GenerationConfig

    config = {"model_type": "idefics3", "top_k": 3, "text_config": {"repetition_penalty": 1.5, "top_k": 9}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = generation_settings(find_checkpoint(str(tmp_path), weights=False))
    expected = GenerationConfig.from_pretrained(tmp_path, config_file_name="config.json", _from_model_config=True)
    assert (settings["top_k"], settings["repetition_penalty"]) == (expected.top_k, expected.repetition_penalty)
