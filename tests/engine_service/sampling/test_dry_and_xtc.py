import pytest
from transformers import LogitsProcessorList

from engine_service.options.options import Options
from tandem.checkpoint import find_checkpoint
from tandem.vocabulary import load_vocabulary
from tests.support.samplers import dry_processor, xtc_processor

PROMPT = [40, 41, 42, 40, 41]
# With few tokens to choose from, it soon repeats itself.
PLAIN = {"max_new_tokens": 40, "eos_token_id": [], "suppress_tokens": list(range(48, 320))}
DRY = {"dry_multiplier": 2.0, "dry_allowed_length": 1}


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 1, "top_k": 3}])
def test_dry_gives_the_tokens_of_generate_with_such_a_processor(llama, oracle, tiny, mode):
    pieces = load_vocabulary(find_checkpoint(str(tiny("llama")), weights=False), oracle.tokenizer).pieces
    processors = LogitsProcessorList([dry_processor(pieces, Options(**DRY))])
    result = llama.generate(PROMPT, **PLAIN, **mode, **DRY)
    assert [result.token_ids] == oracle.generate(PROMPT, logits_processor=processors, **PLAIN, **mode).tokens
    assert result.token_ids != llama.generate(PROMPT, **PLAIN, **mode).token_ids


def test_xtc_gives_the_tokens_of_generate_with_such_a_processor(llama, oracle):
    sampled, processors = PLAIN | {"do_sample": True, "seed": 1, "top_k": 0}, LogitsProcessorList([xtc_processor(0.02)])
    result = llama.generate(PROMPT, xtc_probability=1.0, xtc_threshold=0.02, **sampled)
    assert [result.token_ids] == oracle.generate(PROMPT, logits_processor=processors, **sampled).tokens
    assert result.token_ids != llama.generate(PROMPT, **sampled).token_ids


def test_xtc_strikes_as_often_as_it_is_asked_to_and_drafts_change_nothing(llama):
    options = {"do_sample": True, "top_k": 2, "xtc_probability": 0.3, "xtc_threshold": 0.0, "random_key": 1}
    options |= {"max_new_tokens": 200, "eos_token_id": [], "logprobs": 2, "processed_logprobs": True}
    result = llama.generate(PROMPT, **options)
    assert 40 < sum(len(entry.top) == 1 for entry in result.logprobs) < 80
    assert llama.generate(PROMPT, use_assistant=True, **options).token_ids == result.token_ids
