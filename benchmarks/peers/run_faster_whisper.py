"""CTranslate2 on speech, through faster-whisper's batched pipeline."""

import time

import ctranslate2
import faster_whisper
import numpy as np

from benchmarks.jobs import Job, Outcome


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        self.about = f"{ctranslate2.__version__}, faster-whisper {faster_whisper.__version__}"
        whisper = faster_whisper.WhisperModel(model, device="cpu", compute_type=weights, cpu_threads=threads)
        self._pipeline = faster_whisper.BatchedInferencePipeline(whisper)
        self._rate = whisper.feature_extractor.sampling_rate

    def run(self, job: Job) -> Outcome:
        clips = [np.load(path) for path in job.clips]
        if job.times_words:
            return self._time_words(clips[0], job.beams)
        # The pipeline batches the pieces of one recording, so the clips are laid end to end and cut again.
        length = len(clips[0]) / self._rate
        cuts = [{"start": index * length, "end": (index + 1) * length} for index in range(len(clips))]
        recording = np.concatenate(clips)
        start = time.perf_counter()
        # No max_new_tokens: CTranslate2 would halve it, and its own limit is the job's.
        pending, _ = self._pipeline.transcribe(
            recording,
            clip_timestamps=cuts,
            batch_size=len(clips),
            language="en",
            beam_size=job.beams,
            temperature=0.0,
            without_timestamps=True,
            vad_filter=False,
        )
        segments = list(pending)
        seconds = time.perf_counter() - start
        return Outcome(seconds, [segment.tokens for segment in segments], [segment.text for segment in segments])

    def _time_words(self, recording: np.ndarray, beams: int) -> Outcome:
        """With the pipeline's defaults: its voice detector cuts the recording, and 8 pieces make a batch."""
        start = time.perf_counter()
        pending, _ = self._pipeline.transcribe(recording, language="en", beam_size=beams, word_timestamps=True)
        segments = list(pending)
        seconds, text = time.perf_counter() - start, "".join(segment.text for segment in segments)
        starts = [float(word.start) for segment in segments for word in segment.words]
        return Outcome(seconds, [], [text], word_starts=starts)
