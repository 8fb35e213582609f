"""Truncated and lying files, and settings that cannot be served."""

import random
import struct

import gguf
import pytest

from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tandem.gguf.header import read_header
from tests.support.tiny_gguf import contents


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return contents(layers=1).write(tmp_path_factory.mktemp("gguf") / "model.gguf")


def checkpoint_of(made, folder):
    return find_checkpoint(str(made.write(folder / "model.gguf")), weights=False)


def test_it_reads_what_the_gguf_package_reads(good):
    header, reader = read_header(good), gguf.GGUFReader(good)
    assert header.metadata.keys() == reader.fields.keys()
    for key, field in reader.fields.items():
        assert header.metadata[key] == pytest.approx(field.contents())
    assert {name: (each.offset, each.size, each.type) for name, each in header.tensors.items()} == {
        each.name: (each.data_offset, each.n_bytes, each.tensor_type) for each in reader.tensors
    }


def overwritten(after, skipped, form, *values):
    def change(data):
        place = data.index(after) + len(after) + skipped
        return data[:place] + struct.pack(form, *values) + data[place + struct.calcsize(form) :]

    return change


# After its name, a matrix has its count of dimensions (4 bytes), its two sizes (16), its type (4) and its offset.
MATRIX = b"blk.0.attn_v.weight"
FAULTS = {
    "it is empty": lambda data: b"",
    "not a GGUF file: it begins with b'<!DO'": lambda data: b"<!DOCTYPE html><html>Not found</html>",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:12ab\nsize 105454432\n",
    "truncated within its header": lambda data: data[:10],
    "header runs past its end at byte 2000": lambda data: data[:2000],
    "truncated: output_norm.weight ends at byte": lambda data: data[:-1],
    "version 1 of GGUF": overwritten(b"GGUF", 0, "<I", 1),
    "version 4 of GGUF": overwritten(b"GGUF", 0, "<I", 4),
    "big-endian": overwritten(b"GGUF", 0, ">I", 3),
    "too short for the 1099511627776 tensors": overwritten(b"GGUF", 4, "<Q", 2**40),
    "and 1099511627776 keys": overwritten(b"GGUF", 12, "<Q", 2**40),
    "a count is wrong": overwritten(b"tokenizer.ggml.tokens", 8, "<Q", 2**60),
    "or a count is wrong": overwritten(b"tokenizer.ggml.token_type", 8, "<Q", 2**60),
    "77 is not a valid GGUFValueType": overwritten(b"llama.block_count", 0, "<I", 77),
    "attn_v.weight has the unknown type 99": overwritten(MATRIX, 20, "<I", 99),
    r"the shape \[128, 100\], which Q6_K cannot hold": overwritten(MATRIX, 4, "<Q", 100),
    "truncated: blk.0.attn_v.weight ends": overwritten(MATRIX, 12, "<Q", 2**62),
    "but blk.0.attn_v.weight ends at byte": overwritten(MATRIX, 20, "<I", gguf.GGMLQuantizationType.Q4_0),
    "attn_v.weight begins at byte .*, past the file's end": overwritten(MATRIX, 24, "<Q", 2**50),
    "two tensors named blk.0.attn_k.weight": lambda data: data.replace(MATRIX, b"blk.0.attn_k.weight"),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_damaged_file(good, tmp_path, reason):
    file = tmp_path / "model.gguf"
    file.write_bytes(FAULTS[reason](good.read_bytes()))
    with pytest.raises(StartupError, match=f"model.gguf .*{reason}"):
        find_checkpoint(str(file), weights=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (overwritten(b"GGUF", 4, "<Q", 2**24), "claims 16777216 tensors .* at most 65536"),
        (overwritten(b"GGUF", 20, "<Q", 2**29), "past the limit of 67108864 bytes"),
        (overwritten(b"tokenizer.ggml.merges", 8, "<Q", 2**26), "past the limit of 67108864 bytes"),
    ],
)
def test_a_false_count_that_a_large_file_has_room_for(good, tmp_path, change, reason):
    with (tmp_path / "model.gguf").open("wb") as stream:
        stream.write(change(good.read_bytes()))
        stream.truncate(2**30)
    with pytest.raises(StartupError, match=reason):
        read_header(tmp_path / "model.gguf")


def test_any_changed_byte_of_the_header_is_read_or_refused(good, tmp_path):
    data, file, rng, refused = good.read_bytes(), tmp_path / "model.gguf", random.Random(0), 0
    # The keys open the header, and the tensors close it. Most of what lies between is the vocabulary.
    end = min(each.offset for each in read_header(good).tensors.values())
    for place in [*rng.sample(range(end), 100), *rng.sample(range(end - 1200, end), 200)]:
        file.write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :])
        try:
            checkpoint = find_checkpoint(str(file), weights=False)
            assert checkpoint.config.vocab_size >= checkpoint.load_tokenizer().vocab_size
        except StartupError:
            refused += 1
    assert 100 < refused < 300


def test_split_files(tmp_path):
    made = contents(layers=1)
    first = made.write(tmp_path / "model.gguf", split_max_tensors=4)
    _, second, third = sorted(tmp_path.iterdir())
    assert read_header(third).tensors.keys() == made.tensors.keys()
    assert read_header(third).architecture == "llama"

    def refuses(file, reason):
        with pytest.raises(StartupError, match=reason):
            read_header(file)

    third.write_bytes(third.read_bytes()[:-100])
    refuses(first, "00003-of-00003.gguf is damaged: it is truncated")
    third.write_bytes(second.read_bytes())
    refuses(first, "00003-of-00003.gguf cannot be served: despite its name, it is part 2 of 3")
    second.unlink()
    refuses(first, "its part model-00002-of-00003.gguf is missing")
    refuses(first.rename(tmp_path / "model.gguf"), "one of 3 parts, whose names must end as in -00001-of-00003.gguf")


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("general.type", "adapter", "holds no model: its general.type is 'adapter'"),
        ("llama.expert_count", 8, "lacks llama.expert_used_count"),
        ("llama.block_count", 2**31, "block_count is 2147483648, but it has tensors for 1 layers"),
        ("llama.embedding_length", None, "lacks llama.embedding_length"),
        ("llama.attention.head_count", 0, "head_count is 0, and must be positive"),
        ("llama.attention.head_count_kv", [2, 2], r"head_count_kv is \[2, 2\], and must be of type int"),
        ("llama.attention.head_count_kv", 3, "4 heads .* 3 KV heads"),
        ("llama.attention.value_length", 32, "value_length is 32, but the size of its keys is 64"),
        ("llama.rope.dimension_count", 32, "dimension_count is 32, but whole heads are rotated"),
        ("llama.attention.sliding_window", -1, "sliding_window is -1, and must be positive"),
        ("llama.rope.scaling.type", "longrope", "RoPE scaling 'longrope'"),
        ("llama.vocab_size", 400, "vocab_size is 400, but the rows of token_embd.weight number 331"),
        ("llama.attention.causal", False, "sets llama.attention.causal to False, which is not served"),
        ("llama.logit_scale", 0.5, "sets llama.logit_scale to 0.5, which is not served"),
        ("tokenizer.ggml.eos_token_id", 331, "eos_token_id is 331, but it has only 331 tokens"),
        ("tokenizer.ggml.token_type", [1], "331 tokens, but 1 token types"),
        ("tokenizer.ggml.merges", ["no such"], "its tokenizer is not valid"),
        ("tokenizer.ggml.pre", "falcon", "pre is 'falcon', not one of .* --tokenizer"),
        ("tokenizer.ggml.pre", None, "pre is None, not one of .* --tokenizer"),
        ("tokenizer.ggml.normalizer.lowercase", True, "lowercase is True, .* --tokenizer"),
        ("tokenizer.ggml.model", "bert", "model is 'bert', not one of .* --tokenizer"),
        ("tokenizer.ggml.add_space_prefix", True, "add_space_prefix is True, .* --tokenizer"),
    ],
)
def test_a_setting_that_cannot_be_served(tmp_path, key, value, reason):
    made = contents(layers=1)
    made.metadata[key] = value
    with pytest.raises(StartupError, match=reason):
        checkpoint = checkpoint_of(made, tmp_path)
        _ = checkpoint.config, checkpoint.load_tokenizer()


def test_an_unknown_architecture(tmp_path):
    with pytest.raises(StartupError, match="architecture 'mamba' is not one of llama, qwen2"):
        _ = checkpoint_of(contents("mamba", layers=1), tmp_path).config


def test_settings_that_change_nothing_and_the_older_name_of_linear_scaling(tmp_path):
    made = contents(layers=1).set({"expert_count": 0, "attention.causal": True, "rope.scale_linear": 2.0})
    made.set({"use_parallel_residual": True})
    # It applies only to pairs of texts.
    made.metadata["tokenizer.ggml.add_sep_token"] = True
    checkpoint = checkpoint_of(made, tmp_path)
    assert checkpoint.config.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}
    assert checkpoint.load_tokenizer().encode("") == []


@pytest.mark.parametrize(
    ("stated", "read"),
    [
        ({"yarn_truncate": False, "yarn_ext_factor": 1.0}, {"truncate": False}),
        ({"yarn_attn_factor": 1.3, "yarn_beta_slow": 2.0}, {"attention_factor": 1.3, "beta_slow": 2.0}),
        ({"yarn_attn_factor": 0.88}, {}),
    ],
)
def test_the_settings_of_yarn(tmp_path, caplog, stated, read):
    stated = {"type": "yarn", "factor": 4.0, "original_context_length": 64, **stated}
    made = contents(layers=1).set({f"rope.scaling.{key}": value for key, value in stated.items()})
    common = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e4, "original_max_position_embeddings": 64}
    assert checkpoint_of(made, tmp_path).config.rope_parameters == common | read
    assert ("yarn_attn_factor below 1" in caplog.text) == (not read)


def test_yarn_needs_a_base_above_one(tmp_path):
    made = contents(layers=1).set({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.freq_base": 1.0})
    with pytest.raises(StartupError, match=r"llama.rope.freq_base is 1.0, and YaRN needs more than 1"):
        _ = checkpoint_of(made, tmp_path).config


def test_end_tokens_and_sampling_defaults(tmp_path, caplog):
    made = contents(layers=1)
    tokens = made.metadata["tokenizer.ggml.tokens"]
    made.metadata |= {
        "tokenizer.ggml.tokens": [*tokens[:-1], "<end_of_turn>"],
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": 5,
        "tokenizer.ggml.suppress_tokens": [9, 10],
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.mirostat": 2,
    }
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    defaults = checkpoint_of(made, tmp_path).read_json("generation_config.json")
    assert defaults.pop("suppress_tokens") == [9, 10]
    assert defaults == {"bos_token_id": 0, "eos_token_id": [1, 7, 5, 330], "temperature": 0.6, "top_k": 20}
    assert "model.gguf sets general.sampling.mirostat, which is not served" in caplog.messages
