"""The same weights give the same bits and the same digest, however they were saved."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.errors import StartupError
from tests.support.engines import start_engine

OPTIONS = {"max_new_tokens": 5, "logprobs": 1}


def without_weights(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*safetensors*"))
    return folder, {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save_compiled(tensors, folder):
    save_file({f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")


def save_with_compiled_layers(tensors, folder):
    renamed = {name.replace("layers.0.", "layers.0._orig_mod."): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")


def save_before_torch_1_6(tensors, folder):
    tied = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    torch.save(tied | tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def save_sharded_bin(tensors, folder):
    files = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def answer(folder, eager=False):
    with start_engine(folder, eager=eager) as engine:
        return engine.generate([40, 41, 42], **OPTIONS).outputs, engine.info().weights_digest


@pytest.mark.parametrize("save", [save_compiled, save_with_compiled_layers, save_before_torch_1_6, save_sharded_bin])
def test_a_built_in_family(tiny, tmp_path, llama, save):
    folder, tensors = without_weights(tiny("llama"), tmp_path / "model")
    save(tensors, folder)
    assert answer(folder) == (llama.generate([40, 41, 42], **OPTIONS).outputs, llama.info().weights_digest)


def test_a_generic_family(tiny, tmp_path):
    folder, tensors = without_weights(tiny("phi"), tmp_path / "model")
    save_sharded_bin({f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}, folder)
    assert answer(folder, eager=True) == answer(tiny("phi"), eager=True)


def test_one_changed_weight_changes_the_digest(tiny, tmp_path, llama):
    folder, tensors = without_weights(tiny("llama"), tmp_path / "model")
    tensors["model.layers.1.mlp.down_proj.weight"][33, 71] += 1
    save_file(tensors, folder / "model.safetensors")
    assert answer(folder)[1] not in ("", llama.info().weights_digest)


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_faulty_files_are_refused_and_their_code_never_runs(tiny, tmp_path):
    folder, tensors = without_weights(tiny("llama"), tmp_path / "model")
    file = folder / "pytorch_model.bin"

    def refuses(reason):
        with pytest.raises(StartupError, match=reason), start_engine(folder):
            pass

    refuses("has no weights: no model.safetensors or pytorch_model.bin")
    torch.save(tensors | {"extra": _MakesFolder(tmp_path / "made")}, file)
    refuses("holds more than tensors")
    assert not (tmp_path / "made").exists()
    torch.save({"model": tensors, "step": 7}, file)
    refuses("must hold a model's state_dict")
    os.truncate(file, file.stat().st_size // 2)
    refuses("pytorch_model.bin is damaged")
