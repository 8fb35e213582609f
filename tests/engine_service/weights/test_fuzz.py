"""Seeded damage to weight files and to what describes them. Each is read, or refused with a message."""

import json
import random
import shutil

import pytest

from engine_service.resources import load_resources
from tandem.errors import StartupError
from tests.support import adapters, schemes, tiny_gguf
from tests.support.engines import engine_settings

ODD = [None, True, 0, 1, -1, 3, 2**31, 2**70, 0.5, "", "a", "(", "F16", "I32", "../x", [], [1], [[]], {}, {"a": 1}]
RECIPES = {
    "gptq": schemes.gptq(desc_act=True),
    "awq": schemes.awq(),
    "fp8": schemes.fp8(),
    "compressed": schemes.compressed("pack-quantized", num_bits=4, type="int", strategy="channel"),
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def changed(value, rng):
    parent, key = rng.choice(list(places(value)))
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD)
    return value


def in_json(part=None):
    def damage(data, rng):
        value = json.loads(data)
        changed(value[part] if part else value, rng)
        return json.dumps(value).encode()

    return damage


def in_safetensors(data, rng):
    """Most of these changes pass the library's own checks, which leaves them to ours."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    name, other = rng.sample(sorted(header.keys() - {"__metadata__"}), 2)
    tensor = header[name]
    match rng.randrange(6):
        case 0:
            header[name], header[other] = header[other], tensor
        case 1:
            tensor["shape"] = rng.choice([tensor["shape"][::-1], [1, *tensor["shape"]], [*tensor["shape"], 1]])
        case 2:
            tensor["dtype"] = {"I32": "F32", "F32": "I32", "F16": "I16", "BF16": "I16"}.get(tensor["dtype"], "U8")
        case 3:
            header[name[:-1]] = header.pop(name)
        case 4:
            first, last = (end + at for at in tensor["data_offsets"])
            data = data[:first] + rng.randbytes(last - first) + data[last:]
        case _:
            changed(tensor, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def in_gguf(data, rng):
    """In the settings that open the file, or in the list of tensors."""
    tensors = data.index(b"token_embd.weight")
    at = rng.choice([rng.randrange(600), tensors + rng.randrange(1000)])
    return data[:at] + bytes([rng.choice([0, 1, 255, data[at] ^ 1, data[at] ^ 32])]) + data[at + 1 :]


@pytest.fixture(params=[10, pytest.param(100, marks=pytest.mark.slow)])
def check(request):
    def load(model, settings):
        load_resources(str(model), engine_settings(eager=True, threads=1, cache_tokens=256, **settings))

    def check(file, damage, model, **settings):
        whole, refused = file.read_bytes(), 0
        for seed in range(request.param):
            file.write_bytes(damage(whole, random.Random(f"{file.name} {model.parent.name} {seed}")))
            try:
                load(model, settings)
            except StartupError:
                refused += 1
        file.write_bytes(whole)
        load(model, settings)
        assert refused

    return check


@pytest.mark.parametrize("name", RECIPES)
def test_a_quantized_checkpoint(check, tmp_path, name):
    folder, _ = schemes.save_quantized("llama", RECIPES[name], tmp_path / name, num_hidden_layers=1)
    check(folder / "config.json", in_json("quantization_config"), folder)
    check(folder / "model.safetensors", in_safetensors, folder)


def test_an_index_of_shards(check, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "index" / "model")
    check(folder / "model.safetensors.index.json", in_json(), folder)


def test_a_gguf_file(check, tmp_path):
    file = tiny_gguf.contents(layers=1).write(tmp_path / "gguf" / "model.gguf")
    check(file, in_gguf, file)


def test_an_adapter(check, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "adapted" / "model")
    adapter = adapters.save_adapter(folder, tmp_path / "adapter")
    for name, damage in (("adapter_config.json", in_json()), ("adapter_model.safetensors", in_safetensors)):
        check(adapter / name, damage, folder, adapter=[f"own={adapter}"])
