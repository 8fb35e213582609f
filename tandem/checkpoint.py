"""Finds a model's files, in a folder or on the hub, and reads what both services need of them."""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tandem.errors import StartupError, first_line
from tandem.gguf.config import model_config
from tandem.gguf.generation import generation_config
from tandem.gguf.header import Header, read_header
from tandem.gguf.names import files_tagged, tags_of
from tandem.gguf.tokenizer import build_tokenizer, chat_templates
from tandem.hub import download_files, download_settings, download_weights, files_in, list_files

_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")
# For models with no table of positions.
_DEFAULT_CONTEXT = 2048
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# The most tokens that one image, or one group of a video's frames, may make. It is what Qwen's checkpoints allow.
MAX_PICTURE_TOKENS = 16384
ADAPTER_CONFIG = "adapter_config.json"
# In order of preference.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The types of text encoder that are served, and the prefix of each one's weights in a checkpoint with a head.
ENCODERS = {"bert": "bert", "roberta": "roberta", "xlm-roberta": "roberta", "camembert": "roberta", "mpnet": "mpnet"}


def padding_position(config: Any) -> int | None:
    """All encoders but BERT give the pad token its id as its position, and count the others on from there."""
    if config.model_type == "bert" or config.model_type not in ENCODERS:
        return None
    return 1 if config.model_type == "mpnet" else int(config.pad_token_id or 0)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    # The hub's commit; empty for a folder.
    revision: str
    # What --tokenizer names.
    tokenizer_source: "Checkpoint | None" = None
    # Where the model is an adapter: that one's files. The others here are then those of its base.
    adapter: "Checkpoint | None" = None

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
        config = getattr(self.config, "text_config", None) or self.config
        for name in ("vocab_size", "hidden_size"):
            if not getattr(config, name, None):
                reason = f"its configuration describes no single text model (it has no {name})"
                raise StartupError(f"{self.name} cannot be served: {reason}")
        return config

    @cached_property
    def media_kinds(self) -> frozenset[str]:
        """Which of image, video and audio its configuration has a tower for, beside a text model."""
        signs = {"image": "vision_config", "video": "video_token_id", "audio": "audio_config"}
        kinds = {kind for kind, name in signs.items() if getattr(self.config, name, None) is not None}
        return frozenset(kinds if "image" in kinds else kinds - {"video"})

    def processor_settings(self, part: str) -> dict[str, Any]:
        """Newer checkpoints nest every part's settings in one file. Older ones have a file for video at most."""
        settings: dict[str, Any] = self.read_json("processor_config.json").get(part) or {}
        if part == "video_processor":
            settings = settings or self.read_json("video_preprocessor_config.json")
        return settings or self.read_json("preprocessor_config.json")

    def text_model(self) -> "Checkpoint":
        """As if it held nothing but the text model that it nests."""
        config = copy.copy(self.text_config)
        # Older checkpoints state this in the nested configuration, and newer ones in the outer.
        ties = (getattr(each, "tie_word_embeddings", False) for each in (self.config, config))
        config.tie_word_embeddings = any(ties)
        inner = copy.copy(self)
        vars(inner).update(config=config, text_config=config)
        return inner

    @cached_property
    def context_length(self) -> int:
        """The most tokens, prompt and output together, that one (decoder) sequence can hold."""
        config = self.text_config
        length = next((int(value) for key in _CONTEXT_KEYS if (value := getattr(config, key, None))), _DEFAULT_CONTEXT)
        if (padding := padding_position(config)) is not None:
            return length - padding - 1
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
        if self.tokenizer_source is None:
            return self._own_tokenizer()
        tokenizer = self.tokenizer_source.load_tokenizer()
        if tokenizer.vocab_size > self.text_config.vocab_size:
            flag = "" if self.tokenizer_source is self.adapter else "--tokenizer: "
            raise StartupError(
                f"{flag}{self.tokenizer_source.name} has {tokenizer.vocab_size} tokens, "
                f"and {self.name} only {self.text_config.vocab_size}"
            )
        tokenizer.chat_template = tokenizer.chat_template or self._own_chat_template()
        return tokenizer

    def has_other_chat_template(self, other: "Checkpoint") -> bool:
        with suppress(StartupError, OSError, ValueError):
            return self._own_chat_template() not in (None, (other.tokenizer_source or other)._own_chat_template())
        return False

    def _own_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # The folder that --tokenizer names may hold nothing else.
        config = self.config if self.read_json("config.json") else None
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        except Exception as error:
            raise StartupError(f"The tokenizer of {self.name} cannot be loaded: {first_line(error)}") from error
        # With no files to read, transformers builds an empty tokenizer rather than failing.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise StartupError(f"{self.name} has no tokenizer files, such as tokenizer.json")
        return tokenizer

    def _own_chat_template(self) -> Any:
        file = self.folder / "chat_template.jinja"
        return (
            file.read_text("utf-8") if file.is_file() else self.read_json("tokenizer_config.json").get("chat_template")
        )


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """Its metadata stands in for all the small files. Whatever else lies in its folder is not its own."""

    header: Header

    def read_json(self, filename: str) -> dict[str, Any]:
        if filename == "generation_config.json":
            return self._generation_config
        return model_config(self.header) if filename == "config.json" else {}

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        values = generation_config(self.header)
        if not values["eos_token_id"] and self.tokenizer_source is not None:
            values["eos_token_id"] = self.load_tokenizer().eos_token_id
        if self.config.is_encoder_decoder:
            values["decoder_start_token_id"] = self.config.decoder_start_token_id
        return values

    @cached_property
    def config(self) -> Any:
        values = self.read_json("config.json")
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**values, name_or_path=self.name)
        except Exception as error:
            raise self.header.refusal(f"its metadata is not valid: {first_line(error.__cause__ or error)}") from error

    def _own_tokenizer(self) -> Any:
        return build_tokenizer(self.header)

    def _own_chat_template(self) -> Any:
        return chat_templates(self.header)


def find_checkpoint(
    model: str, *, weights: bool, revision: str | None = None, tokenizer: str | None = None
) -> Checkpoint:
    """`model` is a folder or a hub name, either with a :TAG for one of its GGUF files; or it is such a file.

    `weights` says whether those are downloaded too. `tokenizer` is named in the same way, and replaces the model's.
    """
    checkpoint = _find_gguf(model, revision) or _find_folder(model, revision, weights)
    if tokenizer is None:
        return checkpoint
    try:
        source = _find_gguf(tokenizer, None) or Checkpoint(tokenizer, *_folder_and_commit(tokenizer, None))
    except StartupError as error:
        raise StartupError(f"--tokenizer: {error}") from error
    return replace(checkpoint, tokenizer_source=source)


def _find_gguf(model: str, revision: str | None) -> GgufCheckpoint | None:
    file, commit = Path(model).expanduser(), ""
    place, _, tag = model.rpartition(":")
    if file.is_dir():
        return None
    if file.is_file():
        _refuse_revision(model, revision, "a file")
    elif place and (folder := Path(place).expanduser()).is_dir():
        _refuse_revision(place, revision, "a folder")
        file = folder / files_tagged(tag, files_in(folder), place)[0]
    elif place:
        names, are_all = list_files(place, revision)
        names = files_tagged(tag, names, place if are_all else f"The hub is out of reach, and the cache of {place}")
        folder = download_files(place, revision, names)
        file, commit = folder / names[0], folder.name
    elif file.suffix.lower() == ".gguf":
        raise StartupError(f"There is no file {model}. One on the hub is named as in owner/repository:Q4_K_M")
    else:
        return None
    return GgufCheckpoint(model, file.parent, commit, header=read_header(file))


def _find_folder(model: str, revision: str | None, weights: bool) -> Checkpoint:
    folder, commit = _folder_and_commit(model, revision)
    if (folder / ADAPTER_CONFIG).is_file():
        return _on_its_base(_with_adapter_weights(Checkpoint(model, folder, commit), weights), weights)
    return _as_model(model, folder, commit, weights)


def find_adapter(place: str, *, weights: bool) -> Checkpoint:
    """`place` is a folder or a hub name."""
    adapter = Checkpoint(place, *_folder_and_commit(place, None))
    if not (adapter.folder / ADAPTER_CONFIG).is_file():
        raise StartupError(f"{place} is not an adapter: it has no {ADAPTER_CONFIG}")
    return _with_adapter_weights(adapter, weights)


def _with_adapter_weights(adapter: Checkpoint, weights: bool) -> Checkpoint:
    for name in ADAPTER_WEIGHTS if weights and adapter.revision else ():
        if (download_files(adapter.name, adapter.revision, [name]) / name).is_file():
            break
    return adapter


def _on_its_base(adapter: Checkpoint, weights: bool) -> Checkpoint:
    """As in transformers, a model in the adapter's own folder comes before the one that it names."""
    names = list_files(adapter.name, adapter.revision)[0] if adapter.revision else files_in(adapter.folder)
    if "config.json" in names and any(
        name.startswith(("model", "pytorch_model")) for name in filter(_is_weights, names)
    ):
        base = _as_model(adapter.name, adapter.folder, adapter.revision, weights)
    else:
        base = _named_base(adapter, weights)
    has_tokenizer = (adapter.folder / "tokenizer_config.json").is_file() and base.folder != adapter.folder
    source = adapter if has_tokenizer else None
    return replace(base, name=adapter.name, revision=adapter.revision, tokenizer_source=source, adapter=adapter)


def _named_base(adapter: Checkpoint, weights: bool) -> Checkpoint:
    settings = adapter.read_json(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    advice = f"Name the base yourself, as in: tandem serve BASE --adapter NAME={adapter.name}"
    if not name or not isinstance(name, str):
        raise StartupError(f"{adapter.name} is an adapter with no base_model_name_or_path. {advice}")
    try:
        folder, commit = _folder_and_commit(name, None if Path(name).expanduser().is_dir() else revision)
        if (folder / ADAPTER_CONFIG).is_file():
            raise StartupError(f"{name} is an adapter too")
        return _as_model(name, folder, commit, weights)
    except StartupError as error:
        raise StartupError(f"{adapter.name} is an adapter whose base cannot be used: {error}. {advice}") from error


def _as_model(model: str, folder: Path, commit: str, weights: bool) -> Checkpoint:
    has_config = (folder / "config.json").is_file()
    if weights and commit and has_config:
        download_weights(model, commit)
    lacks_weights = weights and not _has_weights(files_in(folder))
    # Many repositories of GGUF files have a config.json too, and a few have a tokenizer.
    if not has_config or lacks_weights or not any(folder.glob("tokenizer*")):
        _refuse_untagged(model, list_files(model, commit)[0] if commit else files_in(folder))
    if not has_config:
        raise StartupError(f"{model} is not a transformers model: it has no config.json")
    return Checkpoint(model, folder, commit)


def _has_weights(names: list[str]) -> bool:
    return any(map(_is_weights, names))


def _is_weights(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES) and "/" not in name


def _refuse_untagged(model: str, names: list[str]) -> None:
    """Does nothing unless GGUF files are all that there is to serve."""
    tags = tags_of(names)
    if tags and not ("config.json" in names and _has_weights(names)):
        raise StartupError(f"{model} holds GGUF files; name one as in {model}:{tags[0]}. It has {', '.join(tags)}")


def _folder_and_commit(model: str, revision: str | None) -> tuple[Path, str]:
    folder = Path(model).expanduser()
    if folder.is_dir():
        _refuse_revision(model, revision, "a folder")
        return folder, ""
    folder = download_settings(model, revision)
    return folder, folder.name


def _refuse_revision(model: str, revision: str | None, kind: str) -> None:
    if revision is not None:
        raise StartupError(f"--revision: got {revision!r}, but {model} is {kind}; only a model on the hub has one")
