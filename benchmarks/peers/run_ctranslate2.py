"""CTranslate2 on text models."""

import json
import time
from pathlib import Path

import ctranslate2

from benchmarks.jobs import Job, Outcome


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        self.about = ctranslate2.__version__
        shared = Path(model, "shared_vocabulary.json")
        self._translates = shared.exists()
        self._pieces = json.loads((shared if self._translates else Path(model, "vocabulary.json")).read_bytes())
        self._ids = {piece: index for index, piece in enumerate(self._pieces)}
        kind = ctranslate2.Translator if self._translates else ctranslate2.Generator
        self._model = kind(model, device="cpu", compute_type=weights, intra_threads=threads)

    def run(self, job: Job) -> Outcome:
        prompts = [[self._pieces[token] for token in prompt] for prompt in job.prompts]
        arrivals: list[float] = []
        start = time.perf_counter()
        options = {"beam_size": job.beams, "end_token": []}
        if job.stream:
            options["callback"] = lambda _: arrivals.append(time.perf_counter() - start)
        if self._translates:
            results = self._model.translate_batch(prompts, max_decoding_length=job.new_tokens, **options)
            outputs = [[self._ids[piece] for piece in result.hypotheses[0]] for result in results]
        else:
            # With the prompt left out of the result, it is prefilled in one pass.
            options["include_prompt_in_result"] = False
            results = self._model.generate_batch(prompts, max_length=job.new_tokens, **options)
            outputs = [result.sequences_ids[0] for result in results]
        return Outcome(time.perf_counter() - start, outputs, arrivals=[arrivals])
