"""Naming a GGUF file, on the hub or in a folder, and both services on it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tandem.gguf.names import files_tagged, tags_of
from tandem_client import Client
from tests.support import services
from tests.support import tiny as tiny_models
from tests.support.engines import start_engine
from tests.support.tiny_gguf import GgufOracle, contents
from tests.tandem.fake_hub import REPOSITORY, commit_of, fake_hub

_FIND = """
import sys
from tandem.checkpoint import find_checkpoint
for name in sys.argv[1:]:
    model, _, revision = name.partition("@")
    try:
        found = find_checkpoint(model, weights=False, revision=revision or None)
        print(found.revision, *(file.name for file in found.header.files))
    except Exception as error:
        print(error)
"""
NAMES = [
    *("README.md", "mmproj-Llama-3.2-1B-F16.gguf", "imatrix.gguf"),
    *("mtp-Llama-3.2-1B-Q4_0.gguf", "drafts/eagle3-Llama-3.2-1B-Q6_K.gguf"),
    *(f"Llama-3.2-1B-{tag}.gguf" for tag in ("Q4_0", "Q4_0_4_4", "Q6_K", "Q6_K_L", "UD-Q6_K", "f16", "BF16", "IQ4_XS")),
    *("q8_0/model-00002-of-00002.gguf", "q8_0/model-00001-of-00002.gguf"),
    *("qwen2-q2_k-00001-of-00002.gguf", "qwen2-q2_k-00002-of-00002.gguf", "qwen2-q2_k.gguf"),
    *("small.Q5_0.gguf", "large.Q5_0.gguf", "plain.gguf"),
]


def find(variables, *names):
    """The hub's library reads its variables once, so this takes a process."""
    command = [sys.executable, "-c", _FIND, *(REPOSITORY + name for name in names)]
    done = subprocess.run(command, env=services.environment(variables), capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        *((tag, [f"Llama-3.2-1B-{tag}.gguf"]) for tag in ("Q4_0", "Q6_K", "UD-Q6_K", "f16")),
        ("iq4_xs", ["Llama-3.2-1B-IQ4_XS.gguf"]),
        ("Q8_0", ["q8_0/model-00001-of-00002.gguf", "q8_0/model-00002-of-00002.gguf"]),
        ("Q2_K", ["qwen2-q2_k.gguf"]),
        ("small.q5_0.gguf", ["small.Q5_0.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, files):
    assert files_tagged(tag, NAMES, "there") == files


def test_a_model_that_includes_its_draft_layer_is_a_model():
    assert files_tagged("Q4_0", ["Qwen3.5-MTP-Q4_0.gguf", "mtp-Qwen3.5-Q4_0.gguf"], "there") == [
        "Qwen3.5-MTP-Q4_0.gguf"
    ]


def test_a_tag_that_picks_none_or_several():
    listed = "BF16, F16, IQ4_XS, Q2_K, Q4_0, Q4_0_4_4, Q6_K, Q6_K_L, Q8_0, UD-Q6_K, large.Q5_0.gguf, plain.gguf, small"
    with pytest.raises(StartupError, match=f"no GGUF file tagged Q4; it has {listed}"):
        files_tagged("Q4", NAMES, "there")
    with pytest.raises(StartupError, match=r"several files tagged Q5_0; .* large\.Q5_0\.gguf, small\.Q5_0\.gguf"):
        files_tagged("Q5_0", NAMES, "there")
    assert all(files_tagged(tag, NAMES, "there") for tag in tags_of(NAMES))


def test_local_names(tmp_path):
    file = contents(layers=1).write(tmp_path / "model-Q4_K_M.gguf")
    assert find_checkpoint(f"{tmp_path}:q4_k_m", weights=True).header.files == [file]
    loud = contents(layers=1).write(tmp_path / "loud/model.gguf", split_max_tensors=6)
    parts = [part.rename(part.with_name(f"Q8_0-{part.stem}.GGUF")) for part in sorted(loud.parent.iterdir())]
    assert find_checkpoint(f"{tmp_path}:Q8_0", weights=True).header.files == parts
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for name, revision, reason in [
        (f"{tmp_path}:config.json", None, "no GGUF file tagged config.json"),
        (tmp_path, None, "holds GGUF files; name one as in .*:Q4_K_M"),
        (tmp_path / "other.gguf", None, "There is no file"),
        (file, "main", "--revision: .* is a file"),
    ]:
        with pytest.raises(StartupError, match=reason):
            find_checkpoint(str(name), weights=True, revision=revision)


def test_only_the_tagged_file_is_fetched_and_then_it_serves_offline(tmp_path):
    made, main, old = contents(layers=1), tmp_path / "main", tmp_path / "old"
    for name in ("model-Q4_K_M.gguf", "model-Q4_K_S.gguf", "mmproj-model-Q4_K_M.gguf"):
        made.write(main / name)
    made.write(old / "Q8_0/model-Q8_0.gguf", split_max_tensors=6)
    (old / "config.json").write_text('{"model_type": "llama"}')
    parts = ["model-Q8_0-00001-of-00002.gguf", "model-Q8_0-00002-of-00002.gguf"]
    found = [f"{commit_of('main')} model-Q4_K_M.gguf", " ".join([commit_of("old"), *parts])]
    with fake_hub(tmp_path / "cache", main=main, old=old) as variables:
        assert find(variables, ":q4_k_m", ":Q8_0@old", "", "@old", ":Q8_0", ":Q8_0@new", "s/x:Q8_0") == [
            *found,
            f"{REPOSITORY} holds GGUF files; name one as in {REPOSITORY}:Q4_K_M. It has Q4_K_M, Q4_K_S",
            f"{REPOSITORY} holds GGUF files; name one as in {REPOSITORY}:Q8_0. It has Q8_0",
            f"{REPOSITORY} has no GGUF file tagged Q8_0; it has Q4_K_M, Q4_K_S",
            f"--revision: {REPOSITORY} has no branch, tag or commit 'new'",
            f"{REPOSITORY}s/x is neither a folder nor a model on the hub",
        ]
    assert {file.name for file in (tmp_path / "cache").rglob("snapshots/**/*.gguf")} == {"model-Q4_K_M.gguf", *parts}
    assert find(variables | {"HF_HUB_OFFLINE": "1"}, ":Q4_K_M", ":Q8_0@old", ":Q4_K_S") == [
        *found,
        f"The hub is out of reach, and the cache of {REPOSITORY} has no GGUF file tagged Q4_K_S; it has Q4_K_M",
    ]


def test_both_services_on_a_file_from_the_hub(tmp_path):
    made = contents(layers=1)
    made.metadata["tokenizer.ggml.add_bos_token"] = True
    oracle = GgufOracle(made.write(tmp_path / "main/model-Q4_K_M.gguf"))
    chat = [{"role": "user", "content": "the lazy dog"}]
    with fake_hub(tmp_path / "cache", main=tmp_path / "main") as variables:
        settings = {"precision": "exact", "eager": True, "threads": 1, "cache_tokens": 1024}
        with services.serve(f"{REPOSITORY}:Q4_K_M", env=variables, **settings) as server, Client(server) as client:
            assert client.info().revision == commit_of("main")
            prompt = [tiny_models.BOS, *oracle.tokenizer.encode("the fox")]
            oracle.check(client.generate("the fox", max_new_tokens=8), prompt, max_new_tokens=8)
            prompt = oracle.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
            oracle.check(client.generate(chat, max_new_tokens=8), prompt, max_new_tokens=8)
            if (maps := Path(f"/proc/{server.process.pid}/maps")).exists():
                assert "tokenizers" in maps.read_text()
                assert "libtorch" not in maps.read_text()


def test_services_apart_with_another_tokenizer(tmp_path):
    made, tokenizer, folder = contents(layers=1), tiny_models.byte_level_tokenizer(), tmp_path / "tokenizer"
    # Like SmolVLM's, it would drop a message that is not in parts.
    template = "the {% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    made.metadata |= {"tokenizer.ggml.pre": "unheard-of", "tokenizer.chat_template": template}
    file, tokenizer.chat_template = made.write(tmp_path / "model.gguf"), None
    tokenizer.save_pretrained(folder)
    with (
        start_engine(file, tokenizer=str(folder), assistant_model=str(file), eager=True) as engine,
        services.preprocess(file, tokenizer=folder, engine=engine.address) as server,
        Client(server) as client,
    ):
        expected = engine.generate(tokenizer.encode("the fox"), max_new_tokens=8).token_ids
        assert client.generate([{"role": "user", "content": "fox"}], max_new_tokens=8).token_ids == expected
        # Nothing of the file stays in the engine's memory.
        if (maps := Path(f"/proc/{engine.pid}/maps")).exists():
            assert str(file) not in maps.read_text()


def test_another_tokenizer_for_any_model(tiny, tmp_path):
    def tokenizer_of(model, name):
        return find_checkpoint(str(model), weights=False, tokenizer=str(name)).load_tokenizer()

    bare = shutil.copytree(tiny("llama"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    file = contents(layers=1).write(tmp_path / "model.gguf")
    assert tokenizer_of(bare, file).encode("the fox") == tiny_models.byte_level_tokenizer().encode("the fox")
    with pytest.raises(StartupError, match=r"--tokenizer: .* has 49152 tokens, and .* only 331"):
        tokenizer_of(file, "HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(StartupError, match="--tokenizer: There is no file"):
        tokenizer_of(file, tmp_path / "other.gguf")
