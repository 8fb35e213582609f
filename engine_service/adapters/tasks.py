"""Checks that an adapter was made for what its base is served for: to generate, to embed or to rerank."""

import copy
from dataclasses import replace

from engine_service.adapters.settings import LoraSettings, Unservable
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.sentence_files import Dense, SentenceModel, read_sentence_model


def check_task(adapter: Checkpoint, settings: LoraSettings, base: Checkpoint) -> None:
    served = read_sentence_model(base)
    if served is None and settings.task_type in ("FEATURE_EXTRACTION", "SEQ_CLS"):
        raise Unservable(f"its task_type is {settings.task_type!r}, and its base generates")
    if adapter.folder == base.folder or not (adapter.folder / "modules.json").is_file():
        return
    own = _sentence_model_of(adapter, base)
    if own is not None and any(isinstance(layer, Dense) for layer in own.layers):
        raise Unservable("it has a Dense module of its own, and only the base's is served")
    if own is not None and served is not None:
        # Later releases of the library keep the length with the tokenizer, and add prompts that are empty.
        stated = adapter.read_json("tokenizer_config.json").get("model_max_length")
        length = served.max_length and (own.max_length or stated or served.max_length)
        own = replace(own, max_length=length, prompts=_used(own.prompts))
        served = replace(served, prompts=_used(served.prompts))
    if own != served:
        raise Unservable("its sentence-transformers files differ from its base's; merge it into the base")


def _sentence_model_of(adapter: Checkpoint, base: Checkpoint) -> SentenceModel | None:
    with_config = copy.copy(adapter)
    vars(with_config).update(config=base.config, text_config=base.text_config)
    try:
        return read_sentence_model(with_config)
    except StartupError as error:
        raise Unservable(str(error).replace(str(adapter.folder), adapter.folder.name)) from error


def _used(prompts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in prompts.items() if text}
