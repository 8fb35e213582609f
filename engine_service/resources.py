"""Loads everything that an engine needs, from a model's name and the settings."""

import logging
from dataclasses import dataclass

import torch

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.kernels.interface import Kernels
from engine_service.models.base import Model
from engine_service.models.loading import load_model
from engine_service.options.defaults import generation_settings, model_defaults
from engine_service.options.options import Options
from engine_service.plugins.loading import load_plugins
from engine_service.plugins.registry import Plugins
from engine_service.request.grammar import GrammarCompiler
from engine_service.request.request import Host
from engine_service.runtime.backend import choose_kernels
from engine_service.runtime.capacity import cache_blocks, free_bytes, kv_layout, require_memory
from engine_service.runtime.model import ModelRuntime
from engine_service.runtime.parallel import Followers
from engine_service.speech.transcribe import Speech
from engine_service.weights.reader import Shard, weight_files
from tandem.checkpoint import Checkpoint, find_checkpoint, first_line
from tandem.errors import StartupError
from tandem.settings.engine import CacheKind, EngineSettings, Precision
from tandem.vocabulary import Vocabulary, load_vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resources:
    settings: EngineSettings
    main: ModelRuntime
    draft: ModelRuntime | None
    host: Host
    defaults: Options
    bos_token_id: int | None
    speech: Speech | None
    plugins: Plugins
    grammars: GrammarCompiler
    runtime: dict[str, str]
    # Whether a request's logits are bit-identical whatever shares its batch.
    deterministic: bool
    # Whether a seed gives the draws of generate().
    draws_as_torch: bool

    @property
    def models(self) -> list[ModelRuntime]:
        return [self.main] if self.draft is None else [self.main, self.draft]


def load_resources(model_name: str, settings: EngineSettings) -> Resources:
    try:
        with torch.inference_mode():
            return _load_resources(model_name, settings)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(f"Too little memory: {first_line(error)}") from error


def _load_resources(model_name: str, settings: EngineSettings) -> Resources:
    if settings.offload_tokens is not None and settings.cache is not CacheKind.OFFLOADED:
        raise StartupError("--offload-tokens needs --cache offloaded")
    plugins = load_plugins(settings.plugin or [], trust_remote_code=settings.trust_remote_code)
    checkpoint = find_checkpoint(model_name, weights=True, revision=settings.revision)
    checkpoints = [checkpoint]
    if settings.assistant_model is not None:
        checkpoints.append(find_checkpoint(settings.assistant_model, weights=True))
    kernels, precision = choose_kernels(settings, getattr(checkpoint.config, "dtype", None))
    tokenizer = checkpoint.load_tokenizer()
    vocabulary = load_vocabulary(checkpoint, tokenizer)
    for other in checkpoints[1:]:
        _check_draft(checkpoint, vocabulary, other)

    followers = Followers(checkpoint, settings, kernels.device) if settings.tensor_parallel > 1 else None
    # A draft model is small, and stays whole on the first rank.
    models = [_load(checkpoint, kernels, precision, Shard(0, settings.tensor_parallel))]
    models += [_load(other, kernels, precision, Shard()) for other in checkpoints[1:]]
    block_bytes = sum(kv_layout(model, kernels, settings).block_bytes for model in models)
    blocks = cache_blocks(settings, block_bytes, checkpoint.context_length, kernels.device)
    logger.info(
        "Preparing a cache of %d tokens (%.2f GB), and the step", blocks * BLOCK_TOKENS, blocks * block_bytes / 1e9
    )
    served = [
        ModelRuntime(each, model, kernels, settings, blocks, followers if each is checkpoint else None)
        for each, model in zip(checkpoints, models, strict=True)
    ]
    is_lossy = precision is not Precision.EXACT or settings.cache is CacheKind.QUANTIZED
    for each in served:
        each.warm_up()
        each.check_probe(tolerance=0.25 if is_lossy else 0.002)

    main, model = served[0], models[0]
    draft = served[1] if len(served) > 1 else None
    host = Host(main.lane, vocabulary, checkpoint.text_config.vocab_size, kernels.device, kernels.row_cost)
    if draft is not None:
        host.draft_lane, host.draft_cost = draft.lane, _draft_cost(main, draft)
        host.draft_reads_media = (draft.model.images, draft.model.audio) == (model.images, model.audio)
    generation = generation_settings(checkpoint)
    bos = generation.get("bos_token_id", tokenizer.bos_token_id)
    defaults = model_defaults(generation, host.vocab_size, has_encoder=model.encoder is not None)
    return Resources(
        settings=settings,
        main=main,
        draft=draft,
        host=host,
        defaults=defaults,
        bos_token_id=bos,
        speech=Speech.from_settings(generation, model.audio.window_frames) if model.audio else None,
        plugins=plugins,
        grammars=GrammarCompiler(vocabulary, tokenizer),
        runtime=_describe(main, precision, settings),
        # The order in which three or more ranks are summed depends on a row's place in the step.
        deterministic=kernels.batch_invariant and model.batch_invariant and settings.tensor_parallel <= 2,
        draws_as_torch=precision is Precision.EXACT and kernels.device.type == "cpu",
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(file.stat().st_size for file in weight_files(checkpoint))


def _load(checkpoint: Checkpoint, kernels: Kernels, precision: Precision, shard: Shard) -> Model:
    size = _stored_bytes(checkpoint)
    logger.info("Loading %s (%.2f GB)", checkpoint.name, size / 1e9)
    stored_width = (getattr(checkpoint.config, "dtype", None) or torch.float32).itemsize
    width = {Precision.HALF: 2, Precision.INT8: 1}.get(precision, stored_width)
    needed = size * width // stored_width // shard.ranks
    require_memory(needed, free_bytes(kernels.device), "the weights need", "try a smaller model or --precision int8")
    return load_model(checkpoint, kernels, shard)


def _check_draft(main: Checkpoint, vocabulary: Vocabulary, draft: Checkpoint) -> None:
    own = load_vocabulary(draft, draft.load_tokenizer())
    if own.pieces != vocabulary.pieces or draft.text_config.vocab_size != main.text_config.vocab_size:
        raise StartupError(f"{draft.name} cannot draft for {main.name}: its vocabulary is different")
    encoders = [getattr(each.config, "is_encoder_decoder", False) for each in (main, draft)]
    if encoders[0] != encoders[1] or (encoders[0] and draft.config.model_type != main.config.model_type):
        raise StartupError(f"{draft.name} cannot draft for {main.name}: it does not read the same kind of prompt")


def _draft_cost(main: ModelRuntime, draft: ModelRuntime) -> float:
    """A step's time goes to reading weights. Capped, so that a draft as large as the model still gets a try."""
    return min(_stored_bytes(draft.checkpoint) / _stored_bytes(main.checkpoint), 0.5)


def _describe(main: ModelRuntime, precision: Precision, settings: EngineSettings) -> dict[str, str]:
    kernels = main.kernels
    step = main.compiled_to
    runtime = {
        "device": kernels.device.type,
        "precision": precision.value,
        "kernels": kernels.name,
        "compiled": str(step != "eager").lower(),
        "step": step,
        "tensor_parallel": str(settings.tensor_parallel),
        "step_tokens": str(main.lane.step_rows),
        "cache": settings.cache.value,
        "cache_tokens": str(main.pool.capacity * BLOCK_TOKENS),
        "prefix_cache": str(not settings.no_prefix_cache).lower(),
    }
    if kernels.device.type == "cpu":
        runtime["threads"] = str(max(kernels.threads, torch.get_num_threads()))
    else:
        runtime |= {"gpu": torch.cuda.get_device_name(), "dtype": str(kernels.dtype).removeprefix("torch.")}
    if settings.assistant_model is not None:
        runtime["assistant_model"] = settings.assistant_model
    return runtime
