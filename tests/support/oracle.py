"""transformers' generate(), in float32 on the CPU, one request at a time."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import transformers

from engine_service.cache.prompt import Prompt
from engine_service.resources import load_resources
from tests.support import excuses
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


class Row(NamedTuple):
    """One returned sequence."""

    tokens: list
    text: str
    finish_reason: str
    # Beams have one.
    score: float | None


@dataclass
class Expected:
    rows: list[Row]

    @property
    def tokens(self):
        return [row.tokens for row in self.rows]

    @property
    def scores(self):
        return [row.score for row in self.rows]


def assert_equal_to_rounding(ours, theirs):
    """Each row of logits has its own tolerance, so that a large one hides no error in a small one."""
    errors, allowed = (ours - theirs).abs().amax(-1), ROUNDING * theirs.abs().amax(-1)
    assert (errors <= allowed).all(), f"logits differ by {errors.tolist()}, and rounding explains {allowed.tolist()}"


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
        shown = {name: options.pop(name, False) for name in ("include_stop_string", "keep_special_tokens")}
        inputs = dict(prompt) if isinstance(prompt, dict) else {"input_ids": torch.tensor([prompt])}
        given = inputs.get("input_ids", inputs.get("inputs_embeds"))
        if given is not None:
            inputs.setdefault("attention_mask", torch.ones(given.shape[:2], dtype=torch.long))
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs and not self.has_encoder else 0
        stops = options.pop("stop_strings", [])
        stops = [stops] if isinstance(stops, str) else stops
        if stops:
            criterion = _GeneratedStops(self.tokenizer, stops, length + self.has_encoder)
            options["stopping_criteria"] = [*options.get("stopping_criteria", []), criterion]
        ends = _Ends()
        guidance = StatelessGuidance(self.model, guidance_scale, negative_prompt_ids or _last(prompt), length)
        if seed is not None:
            torch.manual_seed(seed)
        with self._first_processor(guidance if guidance_scale != 1 else None), ends.watching(self.model):
            result = self.model.generate(
                **inputs, **options, use_cache=self._use_cache, return_dict_in_generate=True, output_scores=True
            )
        rows = []
        for earlier, tokens, score in _split(result, ends.lengths):
            text = self._text(earlier, tokens, stops, **shown)
            rows.append(Row(tokens, text, ends.reason(earlier + tokens), score))
        return Expected(rows)

    def check(self, result, prompt, **options):
        """Compares each output's tokens, text, finish reason and score.

        Other tokens are excused only if generate() takes them too when it gets Tandem's logits, which must agree with
        its own to rounding. Every excuse is counted.
        """
        assert not isinstance(result, Exception), (result, options)
        tokens, expected = [output.token_ids for output in result.outputs], self.generate(prompt, **options)
        needs_excuse = tokens != expected.tokens and isinstance(prompt, list) and not self.has_encoder
        if needs_excuse:
            with self.on_tandem_logits():
                expected = self.generate(prompt, **options)
        assert tokens == expected.tokens, f"tokens: {tokens} for {expected.tokens}, from {prompt} with {options}"
        for output, row in zip(result.outputs, expected.rows, strict=True):
            case = f"in output {output.index}, {row.tokens}, with {options}"
            assert output.text == row.text, f"text: {output.text!r} for {row.text!r}, {case}"
            reason = output.finish_reason
            assert reason == row.finish_reason, f"finish reason: {reason} for {row.finish_reason}, {case}"
            score = None if row.score is None else pytest.approx(row.score, rel=2e-3, abs=2e-3)
            assert output.score == score, f"score: {output.score} for {row.score}, {case}"
        excuses.TALLY.add(excused=needs_excuse)

    def _text(self, earlier, tokens, stops, *, include_stop_string, keep_special_tokens):
        """What the tokenizer's own decoding adds to the text before, as far as the first stop string."""
        # Only whether any text came before matters. The prompt's own could end inside a character.
        opens_text = set(earlier) <= {*self.tokenizer.all_special_ids, *self._special_ids}
        before = [] if opens_text else self.tokenizer.encode("a", add_special_tokens=False)
        decode = functools.partial(self.tokenizer.backend_tokenizer.decode, skip_special_tokens=not keep_special_tokens)
        text = decode(before + tokens).removeprefix(decode(before))
        if matches := [(text.index(stop), len(stop)) for stop in stops if stop in text]:
            start, length = min(matches)
            return text[: start + length * include_stop_string]
        return text

    @functools.cached_property
    def _special_ids(self):
        return [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]

    @contextmanager
    def on_tandem_logits(self):
        def substitute(_module, _arguments, keywords, output):
            ours = torch.stack([self._tandem_logits(ids) for ids in keywords["input_ids"].tolist()])
            assert_equal_to_rounding(ours, output.logits[:, -1])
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


def _split(result, lengths):
    """Gives each sequence of generate() as the tokens that it began with, those generated, and its score."""
    if getattr(result, "beam_indices", None) is None:
        start = result.sequences.shape[1] - len(result.scores)
        counts, scores = [lengths[row] for row in range(len(result.sequences))], [None] * len(result.sequences)
    else:
        counts, scores = (result.beam_indices >= 0).sum(1).tolist(), result.sequences_scores.tolist()
        start = result.sequences.shape[1] - max(counts)
    for ids, count, score in zip(result.sequences.tolist(), counts, scores, strict=True):
        # Where there are too few beams, transformers pads with ones scored near -1e9.
        if score is None or score > -1e5:
            yield ids[:start], ids[start : start + count], score


def _last(prompt):
    return prompt[-1:] if isinstance(prompt, list) else None


class _GeneratedStops(transformers.StopStringCriteria):
    """Only generated text counts."""

    def __init__(self, tokenizer, stops, prompt_length):
        super().__init__(tokenizer, stops)
        self.prompt_length = prompt_length

    def __call__(self, input_ids, scores, **keywords):
        return super().__call__(input_ids[:, self.prompt_length :], scores, **keywords)


# When several hold at once, the first of these is reported. Any other class is a caller's criterion.
_REASONS = {
    transformers.EosTokenCriteria: "eos",
    _GeneratedStops: "stop_string",
    None: "criterion",
    transformers.MaxLengthCriteria: "length",
    transformers.MaxTimeCriteria: "time",
}


class _Ends:
    """Notes when each row stops, as its padding looks like any other token, and which criteria stop it."""

    def __init__(self):
        self.lengths, self._steps, self._met = {}, 0, {}

    def reason(self, ids):
        return next(reason for reason in _REASONS.values() if reason in self._met[tuple(ids)])

    def _judge(self, criteria, input_ids, *arguments, **keywords):
        self._steps += 1
        done = torch.zeros(len(input_ids), dtype=torch.bool)
        for criterion in criteria:
            met = torch.zeros_like(done) | criterion(input_ids, *arguments, **keywords)
            for row in met.nonzero().flatten().tolist():
                self.lengths.setdefault(row, self._steps)
                reason = _REASONS.get(type(criterion), _REASONS[None])
                self._met.setdefault(tuple(input_ids[row].tolist()), set()).add(reason)
            done |= met
        return done

    @contextmanager
    def watching(self, model):
        build, judge = model._get_stopping_criteria, self._judge

        class Watched(transformers.StoppingCriteriaList):
            def __call__(self, *arguments, **keywords):
                return judge(self, *arguments, **keywords)

        model._get_stopping_criteria = lambda *a, **k: Watched(build(*a, **k))
        try:
            yield
        finally:
            del model._get_stopping_criteria
