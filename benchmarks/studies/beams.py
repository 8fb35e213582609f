"""A step of several beams, against a step of one sequence."""

import random
from typing import Any

from benchmarks import texts
from benchmarks.checks import WrongOutcomeError
from benchmarks.peers import setup
from benchmarks.random_models import HYBRID
from benchmarks.rounds import alternate, progress
from benchmarks.systems.tandem import start_tandem
from benchmarks.workloads import SMOLLM_360M
from tandem_client import Client

STEPS = 32


class BeamStudy:
    def __init__(self, model: str, kind: str, beams: int, prompt_tokens: int) -> None:
        self.FILES, self._beams, self._prompt_tokens = [(model, kind)], beams, prompt_tokens

    def measure(self, rounds: int) -> dict[str, Any]:
        ((model, kind),) = self.FILES
        prompt = texts.prompt(model, self._prompt_tokens, random.Random("beams"))
        seconds: dict[int, list[float]] = {1: [], self._beams: []}
        with start_tandem(setup.gguf_file(model, kind), "auto") as tandem, tandem.server.process.thawed():
            # Round 0 warms up, and leaves the prompt in the prefix cache, which spares only the untimed part.
            for number, beams in alternate(list(seconds), rounds + 1):
                step = _step_seconds(tandem.client, prompt, beams)
                if number:
                    seconds[beams].append(step)
                    progress(f"{model} {number}/{rounds}  {beams} beams: {step * 1e3:.1f} ms a step")
        return {"one": seconds[1], "beams": seconds[self._beams]}


LONG = BeamStudy(SMOLLM_360M, "Q8_0", beams=8, prompt_tokens=4096)
ON_HYBRID = BeamStudy(HYBRID, "Q4_K_M", beams=4, prompt_tokens=512)


def _step_seconds(client: Client, prompt: list[int], beams: int) -> float:
    """By the engine's clock, since beams stream no token until they agree. The prompt's step makes the first token."""
    result = client.generate(prompt, num_beams=beams, max_new_tokens=STEPS + 1, eos_token_id=[])
    if len(result.token_ids) != STEPS + 1:
        raise WrongOutcomeError(f"wanted {STEPS + 1} tokens, got {len(result.token_ids)}")
    return result.timings.decode_seconds / STEPS
