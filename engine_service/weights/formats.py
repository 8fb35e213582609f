"""Picks the format that a checkpoint's weights are in."""

from engine_service.weights.gguf.files import GgufFiles
from engine_service.weights.safetensors_files import SafetensorsFiles
from engine_service.weights.schemes.opening import with_scheme
from engine_service.weights.source import WeightSource
from engine_service.weights.torch_files import TorchFiles
from tandem.checkpoint import Checkpoint, GgufCheckpoint
from tandem.errors import StartupError

# In order of preference.
_FORMATS: list[type[WeightSource]] = [SafetensorsFiles, TorchFiles]


def open_weights(checkpoint: Checkpoint) -> WeightSource:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufFiles(checkpoint.header, checkpoint.config)
    return with_scheme(checkpoint, open_files(checkpoint))


def open_files(checkpoint: Checkpoint) -> WeightSource:
    for kind in _FORMATS:
        if (checkpoint.folder / kind.filename).is_file():
            return kind([checkpoint.folder / kind.filename])
        files = checkpoint.read_json(index := f"{kind.filename}.index.json").get("weight_map", {})
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise StartupError(f"The weight_map in {index} of {checkpoint.name} must give each tensor's file by name")
        shards = sorted(set(files.values()))
        for shard in shards:
            if not (checkpoint.folder / shard).is_file():
                raise StartupError(f"{checkpoint.name} has no {shard}, which its index of weights lists")
        if shards:
            return kind([checkpoint.folder / shard for shard in shards])
    raise StartupError(f"{checkpoint.name} has no weights: no {' or '.join(kind.filename for kind in _FORMATS)}")
