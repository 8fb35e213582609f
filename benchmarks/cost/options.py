"""Each decoding option at its limit, on a prompt that fills the context and with as many sequences as are allowed."""

import json
import random
from collections.abc import Callable
from typing import Any

from benchmarks.cost.servers import ADAPTER, CONTEXT, VOCAB_SIZE
from tandem.settings.limits import RequestLimits
from tandem.settings.listen import ListenSettings

Fields = dict[str, Any]
LIMITS = RequestLimits()
LONGEST_PROMPT, NEW_TOKENS = CONTEXT - 384, 4
_LARGEST_INT = 2**31 - 1
# Half of what an answer may take goes to each of the two heads, less some for the new tokens.
_MOST_WEIGHTS_A_HEAD = int(0.95 * ListenSettings.max_unread_megabytes * 2**20 / 2 / 4)
# They need a model of another kind or an operator's code.
NOT_COVERED = {"decoder_start_token_id", "source_language", "target_language", "transcription"}
NOT_COVERED |= {"logits_processors", "stopping_criteria"}


class Size:
    """A share of the limits. Its lists differ from run to run, so that no cache hides their cost."""

    def __init__(self, share: float, seed: int) -> None:
        self.share, self.random = share, random.Random(seed)

    def of(self, limit: int) -> int:
        return max(int(limit * self.share), 1)

    def ids(self, limit: int) -> list[int]:
        return self.random.sample(range(3, VOCAB_SIZE), min(self.of(limit), VOCAB_SIZE - 200))

    def words(self, limit: int, letters: int) -> list[str]:
        return ["".join(self.random.choices("bcdfghjklm", k=letters)) for _ in range(self.of(limit))]

    @property
    def prompt(self) -> list[int]:
        """Half of it is all different and half one token, which are the two ways to be costly."""
        half = self.of(LONGEST_PROMPT) // 2
        return [*range(3, 3 + half), *[5] * half]


def _sequences(size: Size) -> list[list[int]]:
    """Many single tokens, and as many lengths as fit, all of which match the end of the prompt."""
    singles = [[token] for token in size.ids(LIMITS.max_listed_tokens // 2)]
    longest = int((2 * len(singles)) ** 0.5) - 1
    return singles + [[5] * length + [7 + length] for length in range(1, longest)]


def _schema(size: Size) -> Fields:
    names = size.words(LIMITS.max_constraint_bytes // 64, 12)
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def _chat(size: Size, **others: Any) -> Fields:
    return {"chat": {"messages": [{"role": "user", "content": "x" * size.of(LONGEST_PROMPT // 2)}], **others}}


def _tools(size: Size) -> Fields:
    schema = {"type": "object", "properties": {}}
    tools = [json.dumps({"name": name, "parameters": schema, "strict": True}) for name in size.words(64, 8)]
    return {"prompt": _chat(size, tools=tools)}


def _config(**values: Any) -> Fields:
    return {"config": values}


def _attentions(size: Size) -> Fields:
    """The answer grows with the square of the prompt, and this one is near the largest that is allowed."""
    prompt = {"tokens": {"ids": size.prompt[: int(size.of(_MOST_WEIGHTS_A_HEAD) ** 0.5)]}}
    return _config(**_ONE_SEQUENCE) | {"prompt": prompt, "output": {"output_attentions": {}}}


def _stops(size: Size) -> Fields:
    return {"values": size.words(LIMITS.max_stop_strings, LIMITS.max_stop_string_bytes)}


_BEAMS = {"num_beams": LIMITS.max_sequences, "length_penalty": 50, "early_stopping": "EARLY_STOPPING_NEVER"}
_CUTS = {"top_p": 0.999, "min_p": 1e-9, "typical_p": 0.999, "epsilon_cutoff": 1e-9, "eta_cutoff": 1e-9}
_GROUPS = {"name": "diverse_beam_search", "arguments": '{"num_beam_groups": 128, "diversity_penalty": 1.0}'}
_ONE_SEQUENCE = {"num_return_sequences": 1, "do_sample": False}

OPTIONS: dict[str, Callable[[Size], Fields]] = {
    "plain": lambda _: _config(priority=-1, seed=1, temperature=1e30, use_model_defaults=False, max_time=1e30),
    "no cache": lambda _: _config(use_cache=False),
    "lengths": lambda _: _config(min_new_tokens=NEW_TOKENS, min_length=1, max_length=_LARGEST_INT),
    "beams": lambda _: _config(do_sample=False, **_BEAMS),
    "beam sampling": lambda _: _config(do_sample=True, top_k=0, **_BEAMS),
    "beam groups": lambda _: _config(do_sample=False, num_beams=LIMITS.max_sequences, custom_generate=_GROUPS),
    "top_k": lambda size: _config(do_sample=True, top_k=size.of(VOCAB_SIZE) - 1),
    "cuts": lambda _: _config(do_sample=True, top_k=0, top_h=0.999, **_CUTS),
    "xtc": lambda _: _config(do_sample=True, top_k=0, xtc_probability=1, xtc_threshold=1e-9),
    "lookup": lambda _: _config(prompt_lookup_num_tokens=_LARGEST_INT, max_matching_ngram_size=64),
    "long lookup": lambda size: _config(
        prompt_lookup_num_tokens=_LARGEST_INT,
        max_new_tokens=size.of(380),
        sequence_bias={"values": [{"ids": [5], "bias": 1e9}]},
        **_ONE_SEQUENCE,
    ),
    "assistant": lambda _: _config(
        use_assistant=True, num_assistant_tokens=_LARGEST_INT, assistant_confidence_threshold=0
    ),
    "guidance": lambda size: _config(guidance_scale=2) | {"negative_prompt": {"tokens": {"ids": size.prompt[:-20]}}},
    "penalties": lambda _: _config(
        repetition_penalty=2, encoder_repetition_penalty=2, presence_penalty=1, frequency_penalty=1
    ),
    "short n-grams": lambda _: _config(no_repeat_ngram_size=1, encoder_no_repeat_ngram_size=1),
    "long n-grams": lambda size: _config(
        no_repeat_ngram_size=size.of(8000), encoder_no_repeat_ngram_size=size.of(8000)
    ),
    "dry": lambda size: _config(
        dry_multiplier=1, dry_base=1, dry_allowed_length=0, dry_penalty_last_n=-1, dry_sequence_breakers=_stops(size)
    ),
    "stop strings": lambda size: _config(stop_strings=_stops(size)),
    "end tokens": lambda size: _config(
        eos_token_id={"ids": size.ids(LIMITS.max_eos_tokens)},
        exponential_decay_length_penalty={"start_index": 0, "decay_factor": 1.01},
    ),
    "bad words": lambda size: _config(bad_words_ids={"values": [{"ids": ids} for ids in _sequences(size)]}),
    "biases": lambda size: _config(sequence_bias={"values": [{"ids": ids, "bias": 0.1} for ids in _sequences(size)]}),
    "suppressed": lambda size: _config(
        suppress_tokens=(most := {"ids": size.ids(VOCAB_SIZE)}), begin_suppress_tokens=most
    ),
    "forced": lambda size: _config(
        forced_bos_token_id=(most := {"ids": size.ids(VOCAB_SIZE)}), forced_eos_token_id=most
    ),
    "repairs": lambda _: _config(renormalize_logits=True, remove_invalid_values=True),
    "schema": lambda size: _config(constraint={"json_schema": json.dumps(_schema(size))}),
    "regex": lambda size: _config(constraint={"regex": "|".join(size.words(LIMITS.max_constraint_bytes // 33, 32))}),
    "choices": lambda size: _config(constraint={"choices": {"values": size.words(2**13, 32)}}),
    "grammar": lambda size: _config(constraint={"grammar": "start: " + '"a"? ' * size.of(600) + '"b"'}),
    "tools": _tools,
    "reasoning": lambda size: _config(max_reasoning_tokens=2) | {"prompt": _chat(size)},
    "logprobs": lambda size: {"output": {"logprobs": size.of(LIMITS.max_logprobs), "processed_logprobs": True}},
    "beams' logprobs": lambda size: (
        _config(do_sample=False, max_new_tokens=1 + size.of(20), **_BEAMS)
        | {"output": {"logprobs": LIMITS.max_logprobs}}
    ),
    # A tenth of them would fit the cache of scores.
    "prompt logprobs": lambda _: _config(use_cache=False) | {"output": {"prompt_logprobs": LIMITS.max_logprobs}},
    "hidden states": lambda _: _config(**_ONE_SEQUENCE) | {"output": {"output_hidden_states": {}}},
    "attentions": _attentions,
    "adapter": lambda _: {"model": ADAPTER},
}
# Pairs that are known to multiply, which every run has beside the seeded ones.
KNOWN_PAIRS = [("beams", name) for name in ("biases", "end tokens", "stop strings", "logprobs", "schema", "dry")]


def request_with(names: tuple[str, ...], size: Size) -> Fields:
    config = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "num_return_sequences": LIMITS.max_sequences}
    request: Fields = {"prompt": {"tokens": {"ids": size.prompt}}, "config": config, "output": {}}
    for name in names:
        for field, value in OPTIONS[name](size).items():
            request[field] = request[field] | value if field in ("config", "output") else value
    return request
