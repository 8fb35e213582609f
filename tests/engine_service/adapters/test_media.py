"""Adapters on models that read pictures."""

import pytest
import transformers

from tandem.errors import StartupError
from tests.support.adapters import AdaptedOracle, save_adapter
from tests.support.engines import start_engine
from tests.support.vision import Prompts, check_logprobs, families, noise

KIND = transformers.AutoModelForImageTextToText
_TEXT_ONLY = r".*language_model.*\.(embed_tokens|[qvo]_proj|in_proj_qkv)"


@pytest.mark.parametrize("name", families("mistral3"))
def test_the_text_model_beside_a_tower(tiny, tmp_path, name):
    """It is served as MODEL. Mistral's pictures have tokens between their lines, which the adapter embeds."""
    folder, parts = tiny(name), ["the ", noise(16, 40), " fox"]
    save_adapter(folder, tmp_path, kind=KIND, target_modules=_TEXT_ONLY)
    prompts = Prompts(tmp_path)
    with start_engine(tmp_path, step_tokens=23) as engine:
        check_logprobs(
            engine, AdaptedOracle(folder, tmp_path, KIND), prompts.ours(parts), Prompts(folder).theirs(parts)
        )


@pytest.mark.slow
def test_a_tower_is_refused_only_if_training_has_changed_it(tiny, tmp_path):
    folder = tiny("gemma3-vision")
    trained, idle = (save_adapter(folder, tmp_path / str(spread), kind=KIND, spread=spread) for spread in (0.1, 0))
    with pytest.raises(StartupError, match=r"it changes model\.vision_tower"), start_engine(trained):
        pass
    with start_engine(idle, adapter=[f"a={idle}"]) as engine:
        assert engine.generate([5, 6], max_new_tokens=2, min_new_tokens=2).token_ids
