"""Finds a model's files, in a folder or on the hub, and reads what both services need of them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from tandem.errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja"]
# Subfolders hold other formats of the same weights, and so does Mistral's consolidated file.
_OTHER_FORMATS = ["*/*", "consolidated*"]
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
        from transformers import CONFIG_MAPPING

        values = self.read_json("config.json")
        model_type = values.get("model_type", "")
        if model_type not in CONFIG_MAPPING:
            raise StartupError(f"{self.name} cannot be served: transformers knows no model type {model_type!r}")
        try:
            return CONFIG_MAPPING[model_type].from_dict(values)
        except Exception as error:
            raise StartupError(f"The config.json of {self.name} is not valid: {first_line(error)}") from error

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


def find_checkpoint(model: str, *, weights: bool) -> Checkpoint:
    """`model` is a folder or a hub name. Downloads show their progress."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(model, folder, revision="")
    else:
        folder = _download(model, [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES)
        checkpoint = Checkpoint(model, folder, revision=folder.name)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} is not a transformers model: it has no config.json")
    return checkpoint


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
        raise StartupError(f"{model} is neither a folder nor a model on the hub") from error
    except Exception as error:
        reason = first_line(error.__cause__ or error)
        raise StartupError(f"{model} is not a folder, and the hub did not provide it: {reason}") from error
