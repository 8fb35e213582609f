"""ONNX Runtime, on batches of texts of like length. It tries a graph as it was exported, and with its layers fused."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from benchmarks.peers.embedding import BATCH_SIZES, TunedEmbedder

_MAX_TOKENS = 256


class Runner(TunedEmbedder):
    def __init__(self, folder: str, precision: str, threads: int) -> None:
        self.about = onnxruntime.__version__
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        options, settings = onnxruntime.SessionOptions(), {}
        options.intra_op_num_threads = threads
        with TemporaryDirectory() as made:
            graphs = {"as exported": f"{folder}/onnx/model.onnx", "fused": f"{made}/fused.onnx"}
            optimize_model(graphs["as exported"], opt_level=0).save_model_to_file(graphs["fused"])
            for name, path in graphs.items():
                graph = path if precision == "exact" else _quantized(path, Path(made, f"{name} int8.onnx"))
                session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
                settings |= {f"{name}, batches of {size}": partial(self._embed, session, size) for size in BATCH_SIZES}
        super().__init__(settings)

    def _embed(self, session: onnxruntime.InferenceSession, batch_size: int, texts: list[str]) -> np.ndarray:
        tokens = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([-len(ids) for ids in tokens]), []
        for start in range(0, len(order), batch_size):
            batch = [tokens[index] for index in order[start : start + batch_size]]
            mask = np.arange(len(batch[0])) < np.array([len(ids) for ids in batch])[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(batch)
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            sums.append(np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32)))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _quantized(source: str, target: Path) -> str:
    # onnx cannot tell the type of what a fused operator gives.
    quantize_dynamic(source, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return str(target)
