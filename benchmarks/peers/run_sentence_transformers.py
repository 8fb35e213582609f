"""sentence-transformers on torch. Its int8 is torch's dynamic quantization of the projections."""

from functools import partial

import sentence_transformers
import torch

from benchmarks.peers.embedding import BATCH_SIZES, TunedEmbedder


class Runner(TunedEmbedder):
    def __init__(self, model: str, precision: str, threads: int) -> None:
        self.about = sentence_transformers.__version__
        torch.set_num_threads(threads)
        embedder = sentence_transformers.SentenceTransformer(model, device="cpu")
        if precision == "int8":
            torch.ao.quantization.quantize_dynamic(embedder, {torch.nn.Linear}, inplace=True)
        super().__init__({f"batches of {size}": partial(embedder.encode, batch_size=size) for size in BATCH_SIZES})
