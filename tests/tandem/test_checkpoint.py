"""Finding a model's files, and reading its configuration as transformers does."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tandem_client import Client
from tests.preprocess_service import helpers
from tests.support import services
from tests.tandem.fake_hub import REPOSITORY, commit_of, fake_hub

_FIND = """
import sys
from tandem.checkpoint import find_checkpoint
print(find_checkpoint(sys.argv[1], weights=True, revision=sys.argv[2] or None).folder)
"""


def folder_with(folder, *names, config=None, encoding="utf-8"):
    for name in ("config.json", *names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    text = json.dumps(config or {"model_type": "llama"}, indent=2)
    (folder / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    return folder


def download(variables, revision=""):
    """The hub's library reads its variables once, so this takes a process. TQDM_POSITION shows bars on a pipe."""
    environment = services.environment(variables | {"TQDM_POSITION": "-1", "HF_HUB_DISABLE_PROGRESS_BARS": "0"})
    command = [sys.executable, "-c", _FIND, REPOSITORY, revision]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_type_that_transformers_remaps(tmp_path, encoding):
    values = {"model_type": "mistral", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    config = find_checkpoint(str(folder_with(tmp_path, config=values, encoding=encoding)), weights=False).config
    assert type(config) is transformers.MinistralConfig
    assert config.layer_types == values["layer_types"]


def test_infinity_as_transformers_writes_it(tmp_path):
    transformers.Mamba2Config(time_step_limit=(0.0, math.inf)).save_pretrained(tmp_path)
    assert '"__float__"' in (tmp_path / "config.json").read_text()
    assert list(find_checkpoint(str(tmp_path), weights=False).config.time_step_limit) == [0.0, math.inf]


def test_a_faulty_value_is_named_with_its_fault(tmp_path):
    folder_with(tmp_path, config={"model_type": "llama", "hidden_size": "64"})
    with pytest.raises(StartupError, match="'hidden_size' expected int, got str"):
        _ = find_checkpoint(str(tmp_path), weights=False).config


def test_code_that_comes_with_a_checkpoint_never_runs(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    code = {"auto_map": {"AutoConfig": "own.Config"}}
    folder_with(tmp_path, config={"model_type": "llama", **code})
    assert type(find_checkpoint(str(tmp_path), weights=False).config) is transformers.LlamaConfig
    folder_with(tmp_path, config={"model_type": "own", **code})
    with pytest.raises(StartupError, match="knows no model type 'own'"):
        _ = find_checkpoint(str(tmp_path), weights=False).config


def adapter_in(folder, *files, **settings):
    folder.mkdir(exist_ok=True)
    for name in files:
        (folder / name).write_text("{}")
    (folder / "adapter_config.json").write_text(json.dumps(settings), "utf-8-sig")
    return folder


def test_an_adapter_is_found_on_the_model_beside_it_or_else_on_the_one_that_it_names(tmp_path):
    base = folder_with(tmp_path / "base", "model.safetensors")
    adapter = adapter_in(tmp_path / "adapter", "adapter_model.safetensors", base_model_name_or_path=str(base))
    found = find_checkpoint(str(adapter), weights=True)
    assert (found.name, found.folder, found.adapter.folder) == (str(adapter), base, adapter)
    assert found.tokenizer_source is None

    adapter_in(adapter, "config.json", "tokenizer_config.json", base_model_name_or_path=str(base))
    found = find_checkpoint(str(adapter), weights=True)
    assert (found.folder, found.tokenizer_source.folder) == (base, adapter)
    (adapter / "model.safetensors").touch()
    assert find_checkpoint(str(adapter), weights=True).folder == adapter


def test_an_adapter_with_no_usable_base_says_how_to_name_one(tmp_path):
    for base, reason in ((None, "no base_model_name_or_path"), (str(tmp_path), "is an adapter too")):
        with pytest.raises(StartupError, match=f"{reason}.*--adapter NAME="):
            find_checkpoint(str(adapter_in(tmp_path, base_model_name_or_path=base)), weights=False)


@pytest.mark.parametrize("files", [["adapter_model.bin"], ["adapter_model.safetensors", "adapter_model.bin"]])
def test_of_an_adapter_on_the_hub_one_file_of_weights_is_fetched(tmp_path, files):
    base = folder_with(tmp_path / "base", "model.safetensors")
    main = adapter_in(tmp_path / "main", *files, "optimizer.bin", base_model_name_or_path=str(base))
    with fake_hub(tmp_path / "cache", main=main) as variables:
        assert download(variables).returncode == 0
    fetched = [path.name for path in (tmp_path / "cache").rglob("snapshots/*/*") if path.suffix != ".json"]
    assert fetched == files[:1]


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(StartupError, match=r"--revision: .* is a folder"):
        find_checkpoint(str(folder_with(tmp_path)), weights=False, revision="main")


def test_one_format_is_fetched_and_only_a_real_download_shows_progress(tmp_path):
    wanted = {"config.json", "additional_chat_templates/tool_use.jinja"}
    shards = {"pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json"}
    others = ["training_args.bin", "onnx/config.json", "original/model.safetensors", "consolidated.safetensors"]
    main = folder_with(tmp_path / "main", *wanted, "model.safetensors", "pytorch_model.bin", *others)
    old = folder_with(tmp_path / "old", *wanted, *shards, *others)
    with fake_hub(tmp_path / "cache", main=main, old=old) as variables:
        first, again = download(variables), download(variables)
        assert files_in(first.stdout.strip()) == wanted | {"model.safetensors"}
        assert "%|" in first.stderr
        assert (again.stdout, again.stderr) == (first.stdout, "")
        assert files_in(download(variables, "old").stdout.strip()) == wanted | shards
        assert "--revision: someone/model has no branch, tag or commit 'new'" in download(variables, "new").stderr
    assert download(variables | {"HF_HUB_OFFLINE": "1"}).stdout == first.stdout
    # The first release did not fetch named templates, and a cache that it filled must still start offline.
    shutil.rmtree(Path(first.stdout.strip(), "additional_chat_templates"))
    assert download(variables | {"HF_HUB_OFFLINE": "1"}).stdout == first.stdout


def test_a_stray_file_beside_the_configuration_is_not_read(tmp_path):
    folder_with(tmp_path, "config.backup.json")
    assert find_checkpoint(str(tmp_path), weights=False).config.model_type == "llama"


def test_both_services_read_the_pinned_revision_and_its_templates(tiny, tmp_path):
    pinned = shutil.copytree(tiny("llama"), tmp_path / "pinned")
    (pinned / "chat_template.jinja").write_text("plain {{ messages[0].content }}")
    (pinned / "additional_chat_templates").mkdir()
    (pinned / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} {{ messages[0].content }}")
    chat = {"messages": [{"role": "user", "content": "fox"}]}
    with fake_hub(tmp_path / "cache", main=tiny("gpt2"), v1=pinned) as variables:
        settings = {"eager": True, "threads": 1, "cache_tokens": 1024}
        with services.serve(REPOSITORY, revision="v1", env=variables, **settings) as server, Client(server) as client:
            assert client.info().revision == commit_of("v1")
            assert helpers.preprocess(server, chat=chat).prompt == "plain fox"
            assert helpers.preprocess(server, chat=chat | {"tools": ['{"name": "f"}']}).prompt == "1 fox"
