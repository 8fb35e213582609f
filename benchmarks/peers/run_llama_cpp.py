"""llama.cpp through its C interface: the batches that its server would form, without the HTTP and the samplers."""

import platform
import time
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.jobs import Job, Outcome


class Runner:
    def __init__(self, model: str, weights: str, threads: int) -> None:
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if platform.machine() == "x86_64" and "AVX2 = 1" not in features:
            raise SystemExit(f"This build of llama.cpp lacks AVX2, so it is no fair peer: {features}")
        vectors = [name for name in ("AVX2", "AVX512", "AVX512_VNNI", "NEON") if f" {name} = 1" in features]
        self.about = f"as in llama-cpp-python {llama_cpp.__version__}, {' '.join(vectors)}"
        self._model = llama_cpp.llama_model_load_from_file(bytes(Path(model)), llama_cpp.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {model}")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._threads = threads
        self._contexts: dict[int, llama_cpp.llama_context_p] = {}

    def run(self, job: Job) -> Outcome:
        context = self._context(len(job.prompts))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        batch = llama_cpp.llama_batch_init(sum(map(len, job.prompts)), 0, 1)
        sequences, arrivals = [list(prompt) for prompt in job.prompts], []
        start = time.perf_counter()
        for step in range(job.new_tokens):
            last_rows, row = [], 0
            for index, tokens in enumerate(sequences):
                for position in range(len(tokens) - 1 if step else 0, len(tokens)):
                    batch.token[row], batch.pos[row] = tokens[position], position
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, index
                    batch.logits[row] = position == len(tokens) - 1
                    row += 1
                last_rows.append(row - 1)
            batch.n_tokens = row
            if status := llama_cpp.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            for tokens, last in zip(sequences, last_rows, strict=True):
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, last), (self._vocabulary,))
                tokens.append(int(logits.argmax()))
            arrivals.append(time.perf_counter() - start)
        llama_cpp.llama_batch_free(batch)
        outputs = [tokens[len(prompt) :] for tokens, prompt in zip(sequences, job.prompts, strict=True)]
        return Outcome(arrivals[-1], outputs, arrivals=arrivals)

    def _context(self, sequences: int) -> llama_cpp.llama_context_p:
        """Sized to the job, as a server's slots would be. The warm-up makes it."""
        if sequences not in self._contexts:
            settings = llama_cpp.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = 256 * sequences, sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            self._contexts[sequences] = llama_cpp.llama_init_from_model(self._model, settings)
        return self._contexts[sequences]
