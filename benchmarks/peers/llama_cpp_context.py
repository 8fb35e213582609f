"""A llama.cpp context through its C interface: the batches that its server would form."""

import ctypes
import os
import platform
from collections.abc import Iterator

import llama_cpp
import numpy as np

# llama.cpp rounds each sequence's cache up to a multiple of this.
_CACHE_PADDING = 256
_RECURRENT_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def load_model(file: str) -> llama_cpp.llama_model_p:
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in features:
        raise SystemExit(f"This build of llama.cpp lacks AVX2, so it is no fair peer: {features}")
    model = llama_cpp.llama_model_load_from_file(os.fsencode(file), llama_cpp.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {file}")
    return model


class Context:
    """Has a slot for each of `sequences`, of at least `tokens`. All else is left at its default."""

    def __init__(
        self, model: llama_cpp.llama_model_p, threads: int, sequences: int, tokens: int, flash_attention: bool
    ) -> None:
        self.flash_attention = flash_attention
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = -(-tokens // _CACHE_PADDING) * _CACHE_PADDING * sequences, sequences
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise SystemExit(f"llama.cpp cannot make a context for {sequences} sequences of {tokens} tokens")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch_rows = llama_cpp.llama_n_batch(self._context)
        self._batch = llama_cpp.llama_batch_init(self._batch_rows, 0, 1)
        self._lengths = [0] * sequences
        # The prompts that the cache begins with.
        self.prompts: list[list[int]] = []
        self._is_hybrid = llama_cpp.llama_model_is_hybrid(model)
        # Each sequence's recurrent state at the end of its prompt.
        self._states: dict[int, ctypes.Array[ctypes.c_uint8]] = {}

    def read(self, prompts: list[list[int]]) -> list[int]:
        """Starts from an empty cache, and gives each prompt's likeliest next token."""
        llama_cpp.llama_memory_clear(self._memory, False)
        self.prompts, self._lengths, self._states = prompts, [0] * len(prompts), {}
        return [int(logits.argmax()) for logits in self.append(prompts)]

    def step(self, tokens: list[int]) -> list[int]:
        return [int(logits.argmax()) for logits in self.append([[token] for token in tokens])]

    def rewind(self) -> None:
        """Forgets what came after the prompts. On a hybrid, the first call must come before the first step."""
        self._lengths = [len(prompt) for prompt in self.prompts]
        for sequence, length in enumerate(self._lengths):
            if self._is_hybrid:
                self._save_or_restore(sequence)
            if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1):
                raise SystemExit("llama.cpp cannot go back to the end of a prompt")

    def _save_or_restore(self, sequence: int) -> None:
        if state := self._states.get(sequence):
            copy = llama_cpp.llama_state_seq_set_data_ext
        else:
            size = llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, _RECURRENT_ONLY)
            state = self._states[sequence] = (ctypes.c_uint8 * size)()
            copy = llama_cpp.llama_state_seq_get_data_ext
        if not copy(self._context, state, len(state), sequence, _RECURRENT_ONLY):
            raise SystemExit("llama.cpp cannot copy a recurrent state")

    def append(self, pieces: list[list[int]], all_logits: bool = False) -> Iterator[np.ndarray]:
        """Takes a piece for each sequence, and yields the logits of its last token. They last until the next yield."""
        rows = [
            (token, self._lengths[sequence] + offset, sequence, all_logits or offset == len(piece) - 1)
            for sequence, piece in enumerate(pieces)
            for offset, token in enumerate(piece)
        ]
        self._lengths = [length + len(piece) for length, piece in zip(self._lengths, pieces, strict=True)]
        for start in range(0, len(rows), self._batch_rows):
            yield from self._decode(rows[start : start + self._batch_rows])

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> Iterator[np.ndarray]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence, wants_logits) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wants_logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        for row, (*_, wants_logits) in enumerate(rows):
            if wants_logits:
                yield np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocabulary,))
