"""The baseline: generate() on the whole batch."""

import time

import numpy as np
import torch
import transformers
from transformers.generation.streamers import BaseStreamer

from benchmarks.jobs import Job, Outcome


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.about = f"{transformers.__version__}, torch {torch.__version__}"
        config = transformers.AutoConfig.from_pretrained(model)
        if config.model_type == "whisper":
            self._processor = transformers.AutoProcessor.from_pretrained(model)
            self._model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model, dtype=weights)
            return
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        self._model = kind.from_pretrained(model, dtype=weights)
        self._model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def run(self, job: Job) -> Outcome:
        return self._transcribe(job) if job.clips else self._generate(job)

    def _generate(self, job: Job) -> Outcome:
        ids, clock = torch.tensor(job.prompts), _Clock()
        start = time.perf_counter()
        sequences = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.new_tokens,
            num_beams=job.beams,
            streamer=clock if job.stream else None,
        )
        seconds = time.perf_counter() - start
        given = 1 if self._model.config.is_encoder_decoder else ids.shape[1]
        # A streamer is handed the prompt first.
        arrivals = [at - start for at in clock.times[1:]]
        return Outcome(seconds, sequences[:, given:].tolist(), arrivals=[arrivals] * len(ids))

    def _transcribe(self, job: Job) -> Outcome:
        clips = [np.load(path) for path in job.clips]
        start = time.perf_counter()
        rate = self._processor.feature_extractor.sampling_rate
        features = self._processor(clips, sampling_rate=rate, return_tensors="pt").input_features
        sequences = self._model.generate(
            features, language="en", max_new_tokens=job.new_tokens, num_beams=job.beams, early_stopping=True
        )
        transcripts = self._processor.batch_decode(sequences, skip_special_tokens=True)
        return Outcome(time.perf_counter() - start, sequences.tolist(), transcripts)
