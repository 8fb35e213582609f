"""transformers' generate(), in float32 on the CPU, one request at a time."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import transformers

from engine_service.cache.prompt import Prompt
from engine_service.resources import load_resources
from tests.support.engines import engine_settings

# Its threads would spin on the cores that the engines under test need.
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# These change nothing about the tokens.
_TANDEM_ONLY = (
    *("logprobs", "processed_logprobs", "use_cache"),
    *("use_assistant", "num_assistant_tokens", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
# Relative to the largest logit of a row.
ROUNDING = 2e-4


@dataclass
class Expected:
    tokens: list
    scores: list | None


class StatelessGuidance:
    """transformers' own processor keeps a cache that beams make stale."""

    def __init__(self, model, scale, negative, prompt_length):
        self.model, self.scale, self.negative, self.prompt_length = model, scale, negative, prompt_length

    def __call__(self, input_ids, scores):
        negative = torch.tensor([self.negative] * len(input_ids))
        if self.model.config.is_encoder_decoder:
            inputs = {"input_ids": negative, "decoder_input_ids": input_ids}
        else:
            inputs = {"input_ids": torch.cat([negative, input_ids[:, self.prompt_length :]], dim=1)}
        unguided = self.model(**inputs, use_cache=False).logits[:, -1].log_softmax(-1)
        return self.scale * (scores.log_softmax(-1) - unguided) + unguided


class Oracle:
    def __init__(self, name, kind=None):
        self.name = str(name)
        self.has_encoder = getattr(transformers.AutoConfig.from_pretrained(name), "is_encoder_decoder", False)
        kind = kind or (transformers.AutoModelForSeq2SeqLM if self.has_encoder else transformers.AutoModelForCausalLM)
        self.model = kind.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", use_kernels=False
        ).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.vocab_size = self.model.config.get_text_config().vocab_size
        self._use_cache = True

    def logits(self, ids, **inputs):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids]), **inputs).logits[0]

    def generate(self, prompt, *, seed=None, negative_prompt_ids=None, guidance_scale=1, **options):
        """`prompt` is a list of ids, or the model's inputs by name."""
        options = {name: value for name, value in options.items() if name not in _TANDEM_ONLY}
        inputs = dict(prompt) if isinstance(prompt, dict) else {"input_ids": torch.tensor([prompt])}
        given = inputs.get("input_ids", inputs.get("inputs_embeds"))
        if given is not None:
            inputs.setdefault("attention_mask", torch.ones(given.shape[:2], dtype=torch.long))
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs and not self.has_encoder else 0
        if "stop_strings" in options:
            stops = _GeneratedStops(self.tokenizer, options.pop("stop_strings"), length + self.has_encoder)
            options["stopping_criteria"] = [*options.get("stopping_criteria", []), stops]
        ends = _Ends()
        guidance = StatelessGuidance(self.model, guidance_scale, negative_prompt_ids or _last(prompt), length)
        if seed is not None:
            torch.manual_seed(seed)
        with self._first_processor(guidance if guidance_scale != 1 else None), ends.watching(self.model):
            result = self.model.generate(
                **inputs, **options, use_cache=self._use_cache, return_dict_in_generate=True, output_scores=True
            )
        start = result.sequences.shape[1] - len(result.scores)
        if getattr(result, "beam_indices", None) is None:
            rows = result.sequences[:, start:].tolist()
            return Expected([tokens[: ends.lengths[row]] for row, tokens in enumerate(rows)], None)
        lengths = (result.beam_indices >= 0).sum(1).tolist()
        start = result.sequences.shape[1] - max(lengths)
        # Where there are too few outputs, transformers pads with ones scored near -1e9.
        rows = zip(result.sequences.tolist(), lengths, result.sequences_scores.tolist(), strict=True)
        real = [(tokens[start : start + count], score) for tokens, count, score in rows if score > -1e5]
        return Expected([tokens for tokens, _ in real], [score for _, score in real])

    def check(self, result, prompt, **options):
        """A difference is excused only if it goes when generate() gets Tandem's logits, which agree to rounding."""
        assert not isinstance(result, Exception), (result, options)
        tokens, expected = [output.token_ids for output in result.outputs], self.generate(prompt, **options)
        if tokens != expected.tokens and isinstance(prompt, list) and not self.has_encoder:
            with self.on_tandem_logits():
                expected = self.generate(prompt, **options)
        assert tokens == expected.tokens, (prompt, options)
        if expected.scores is not None:
            assert [output.score for output in result.outputs] == pytest.approx(expected.scores, rel=2e-3, abs=2e-3)

    @contextmanager
    def on_tandem_logits(self):
        def substitute(_module, _arguments, keywords, output):
            ours = torch.stack([self._tandem_logits(ids) for ids in keywords["input_ids"].tolist()])
            theirs = output.logits[:, -1]
            assert (ours - theirs).abs().max() <= ROUNDING * theirs.abs().max()
            output.logits[:, -1] = ours

        self._use_cache = False
        try:
            with self.model.register_forward_hook(substitute, with_kwargs=True):
                yield
        finally:
            self._use_cache = True

    @functools.cached_property
    def _tandem(self):
        return load_resources(self.name, engine_settings(cache_tokens=1024, step_tokens=1024, eager=True)).main

    def _tandem_logits(self, ids):
        with torch.inference_mode():
            return self._tandem.run_alone(self._tandem.lane, Prompt(ids), [len(ids)])[-1]

    @contextmanager
    def _first_processor(self, processor):
        """Guidance comes before every other processor, and generate() has no argument for that place."""
        build = self.model._get_logits_processor
        first = [processor] if processor else []
        self.model._get_logits_processor = lambda *a, **k: transformers.LogitsProcessorList([*first, *build(*a, **k)])
        try:
            yield
        finally:
            del self.model._get_logits_processor


def _last(prompt):
    return prompt[-1:] if isinstance(prompt, list) else None


class _GeneratedStops(transformers.StopStringCriteria):
    """Only generated text counts."""

    def __init__(self, tokenizer, stops, prompt_length):
        super().__init__(tokenizer, stops)
        self.prompt_length = prompt_length

    def __call__(self, input_ids, scores, **keywords):
        return super().__call__(input_ids[:, self.prompt_length :], scores, **keywords)


class _Ends:
    """Notes the step at which each row stops, as its padding looks like any other token."""

    def __init__(self):
        self.lengths, self._steps = {}, 0

    @contextmanager
    def watching(self, model):
        build, ends = model._get_stopping_criteria, self

        class Watched(transformers.StoppingCriteriaList):
            def __call__(self, *arguments, **keywords):
                done = super().__call__(*arguments, **keywords)
                ends._steps += 1
                for row in done.nonzero().flatten().tolist():
                    ends.lengths.setdefault(row, ends._steps)
                return done

        model._get_stopping_criteria = lambda *a, **k: Watched(build(*a, **k))
        try:
            yield
        finally:
            del model._get_stopping_criteria


@functools.lru_cache(maxsize=2)
def oracle_of(name):
    return Oracle(name)
