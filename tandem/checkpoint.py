"""Finds a model's files, in a folder or on the hub, and reads what both services need of them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tandem.errors import StartupError, first_line
from tandem.hub import download_settings, download_weights

_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")
# For models with no table of positions.
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    # The hub's commit; empty for a folder.
    revision: str

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns an empty object if the file is missing."""
        path = self.folder / filename
        if not path.is_file():
            return {}
        try:
            # Given bytes, json detects a BOM and UTF-16 by itself.
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return content

    @cached_property
    def config(self) -> Any:
        """The transformers configuration. Code that comes with a checkpoint never runs."""
        from transformers import CONFIG_MAPPING, AutoConfig

        model_type = self.read_json("config.json").get("model_type", "")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise StartupError(f"{self.name} cannot be served: transformers knows no model type {model_type!r}")
        # AutoConfig remaps some types, but reads only files, and only in plain UTF-8. So it gets a copy of
        # config.json, and of the variants for single versions of transformers that this may name.
        with TemporaryDirectory() as copies:
            variants = self.read_json("config.json").get("configuration_files", [])
            for file in self.folder.glob("config.*json"):
                if file.name in ("config.json", *variants):
                    Path(copies, file.name).write_text(json.dumps(self.read_json(file.name)))
            try:
                config = AutoConfig.from_pretrained(copies, trust_remote_code=False)
            except Exception as error:
                reason = first_line(error.__cause__ or error)
                raise StartupError(f"The config.json of {self.name} is not valid: {reason}") from error
        # transformers chooses the tokenizers of a few models by this.
        config.name_or_path = self.name
        return config

    @cached_property
    def text_config(self) -> Any:
        return getattr(self.config, "text_config", None) or self.config

    @cached_property
    def context_length(self) -> int:
        """The most tokens, prompt and output together, that one (decoder) sequence can hold."""
        config = self.text_config
        length = next((int(value) for key in _CONTEXT_KEYS if (value := getattr(config, key, None))), _DEFAULT_CONTEXT)
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this point longrope rotates every position anew, so logits would depend on chunking.
        # Dynamic scaling does so past max_position_embeddings, which is the limit already.
        if rope.get("rope_type") == "longrope":
            return min(length, int(rope.get("original_max_position_embeddings", length)))
        return length

    @cached_property
    def encoder_context_length(self) -> int:
        return int(getattr(self.text_config, "max_source_positions", 0)) or self.context_length

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, config=self.config, trust_remote_code=False)
        except Exception as error:
            raise StartupError(f"The tokenizer of {self.name} cannot be loaded: {first_line(error)}") from error
        # With no files to read, transformers builds an empty tokenizer rather than failing.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise StartupError(f"{self.name} has no tokenizer files, such as tokenizer.json")
        return tokenizer


def find_checkpoint(model: str, *, weights: bool, revision: str | None = None) -> Checkpoint:
    """`model` is a folder or a hub name. `weights` says whether those are downloaded too."""
    folder, commit = Path(model).expanduser(), ""
    if not folder.is_dir():
        folder = download_settings(model, revision)
        commit = folder.name
    elif revision is not None:
        raise StartupError(f"--revision: got {revision!r}, but {model} is a folder; only a model on the hub has one")
    if (folder / "adapter_config.json").is_file():
        raise StartupError(
            f"{model} cannot be served: it holds an adapter (adapter_config.json). "
            "Merge that into its model with peft's merge_and_unload(), and save the result in a new folder"
        )
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} is not a transformers model: it has no config.json")
    if weights and commit:
        download_weights(model, commit)
    return Checkpoint(model, folder, commit)
