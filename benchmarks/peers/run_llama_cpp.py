"""llama.cpp without its HTTP and its samplers, and with the better of flash attention on and off for each phase."""

import time
from dataclasses import dataclass
from functools import partial

import llama_cpp

from benchmarks.jobs import Job, Outcome
from benchmarks.peers.llama_cpp_context import Context, load_model
from benchmarks.rounds import fastest

# Room for a job's new tokens, which are fewer in the warm-up that makes the contexts.
_NEW_TOKENS = 128
_TRIAL_STEPS = 4


@dataclass
class _Phases:
    """The context for each. Flash attention is fixed for a context's life, and changes the layout of its cache."""

    prompt: Context
    decoding: Context

    def __str__(self) -> str:
        prompt, decoding = ("on" if each.flash_attention else "off" for each in (self.prompt, self.decoding))
        return f"{prompt} for prompts, {decoding} for decoding"


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        self._model, self._threads = load_model(model), threads
        features = llama_cpp.llama_print_system_info().decode()
        vectors = [name for name in ("AVX2", "AVX512", "AVX512_VNNI", "NEON") if f" {name} = 1" in features]
        self.about = f"as in llama-cpp-python {llama_cpp.__version__}, {' '.join(vectors)}"
        self._phases: dict[tuple[int, int], _Phases] = {}

    def run(self, job: Job) -> Outcome:
        shape = len(job.prompts), max(map(len, job.prompts))
        if shape not in self._phases:
            self._phases[shape] = self._choose(job.prompts, *shape)
        phases = self._phases[shape]
        # Untimed, so that neither phase pays for the other's setting.
        if phases.decoding is not phases.prompt and phases.decoding.prompts != job.prompts:
            phases.decoding.read(job.prompts)

        _touch(phases.prompt)
        start = time.perf_counter()
        steps = [phases.prompt.read(job.prompts)]
        arrivals = [time.perf_counter() - start]

        _touch(phases.decoding)
        start, prompt_seconds = time.perf_counter(), arrivals[0]
        while len(steps) < job.new_tokens:
            steps.append(phases.decoding.step(steps[-1]))
            arrivals.append(prompt_seconds + time.perf_counter() - start)
        outputs = [list(tokens) for tokens in zip(*steps, strict=True)]
        return Outcome(arrivals[-1], outputs, arrivals=[arrivals] * len(outputs), flash_attention=str(phases))

    def _choose(self, prompts: list[list[int]], sequences: int, length: int) -> _Phases:
        """Tries both settings on the job itself, in contexts sized to it, as a server's slots would be."""
        contexts = [Context(self._model, self._threads, sequences, length + _NEW_TOKENS, on) for on in (True, False)]
        for context in contexts:
            context.read([prompt[:1] for prompt in prompts])
        return _Phases(
            prompt=fastest({each: partial(each.read, prompts) for each in contexts}, rounds=5, seconds=25),
            decoding=fastest({each: partial(_decode, each, _TRIAL_STEPS) for each in contexts}, rounds=15, seconds=8),
        )


def _decode(context: Context, steps: int) -> None:
    """Leaves only the prompts in the cache."""
    context.rewind()
    tokens = [prompt[-1] for prompt in context.prompts]
    for _ in range(steps):
        tokens = context.step(tokens)
    context.rewind()


def _touch(context: Context) -> None:
    """One step reads all the weights and the cache."""
    _decode(context, 1)
