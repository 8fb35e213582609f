"""OpenVINO GenAI's continuous batching, which batches beams too."""

import time

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.jobs import Job, Outcome

# Left alone, it computes in bfloat16 where it can, and keeps activations and the KV cache in 8 bits.
_FLOAT_ARITHMETIC = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "KV_CACHE_PRECISION": "f16",
}


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        self.about = genai.__version__.partition("-")[0]
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.cache_size = 1
        properties = {"INFERENCE_NUM_THREADS": threads} | (_FLOAT_ARITHMETIC if weights == "f16" else {})
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def run(self, job: Job) -> Outcome:
        config = genai.GenerationConfig(max_new_tokens=job.new_tokens, num_beams=job.beams, ignore_eos=True)
        config.num_return_sequences = 1
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in job.prompts]
        if job.stream:
            return self._stream(prompts[0], config)
        start = time.perf_counter()
        results = self._pipeline.generate(prompts, [config] * len(prompts))
        return Outcome(time.perf_counter() - start, [list(result.m_generation_ids[0]) for result in results])

    def _stream(self, prompt: openvino.Tensor, config: genai.GenerationConfig) -> Outcome:
        tokens: list[int] = []
        arrivals: list[float] = []
        start = time.perf_counter()
        request = self._pipeline.add_request(0, prompt, config)
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            while request.can_read():
                tokens += [token for output in request.read().values() for token in output.generated_ids]
            arrivals += [time.perf_counter() - start] * (len(tokens) - len(arrivals))
        return Outcome(time.perf_counter() - start, [tokens], arrivals=[arrivals])
