"""Loads everything that an engine needs, from a model's name and the settings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from engine_service import diverse_beam
from engine_service.adapters.opening import find_fixed, folder_bytes, open_adapters
from engine_service.adapters.store import AdapterStore
from engine_service.kernels.interface import Kernels
from engine_service.models.base import Model
from engine_service.models.loading import family_of, load_model
from engine_service.options.defaults import generation_settings, model_defaults
from engine_service.options.languages import Languages, read_languages
from engine_service.options.options import Options
from engine_service.plugins.loading import load_plugins
from engine_service.plugins.registry import Plugins
from engine_service.request.grammar import GrammarCompiler
from engine_service.request.request import Host
from engine_service.runtime.backend import choose_kernels
from engine_service.runtime.capacity import bytes_once_loaded, fit_cache, free_bytes, kv_layout, require_memory
from engine_service.runtime.model import ModelRuntime
from engine_service.runtime.parallel import Followers
from engine_service.runtime.rank_adapters import share_adapter
from engine_service.runtime.step_size import largest_step_bytes
from engine_service.speech.controls import Speech
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Shard, Weights
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint, find_checkpoint
from tandem.errors import StartupError, first_line
from tandem.sentence_files import read_sentence_model
from tandem.settings.engine import CacheKind, EngineSettings, Precision
from tandem.vocabulary import Vocabulary, load_vocabulary

logger = logging.getLogger(__name__)

# A draft model runs ahead and is then taken back, by default by at most 20 tokens.
_DRAFT_SLACK = 32


@dataclass(frozen=True)
class Resources:
    """All that an engine loads at start."""

    settings: EngineSettings
    main: ModelRuntime
    draft: ModelRuntime | None
    host: Host
    defaults: Options
    bos_token_id: int | None
    speech: Speech | None
    languages: Languages
    plugins: Plugins
    grammars: GrammarCompiler
    runtime: dict[str, str]
    weights_digest: str
    # Whether a request's logits are bit-identical whatever shares its batch.
    deterministic: bool
    # Whether a seed gives the draws of generate().
    draws_as_torch: bool
    adapters: AdapterStore

    @property
    def models(self) -> list[ModelRuntime]:
        return [self.main] if self.draft is None else [self.main, self.draft]


def load_resources(
    model_name: str, settings: EngineSettings, wait_for_neighbours: Callable[[], int] = lambda: 1
) -> Resources:
    """`wait_for_neighbours` returns once all engines that share the device hold their weights, with their number."""
    try:
        with torch.inference_mode():
            return _load_resources(model_name, settings, wait_for_neighbours)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(f"Too little memory: {first_line(error)}") from error


def _load_resources(model_name: str, settings: EngineSettings, wait_for_neighbours: Callable[[], int]) -> Resources:
    if settings.offload_tokens is not None and settings.cache is not CacheKind.OFFLOADED:
        raise StartupError("--offload-tokens needs --cache offloaded")
    plugins = Plugins()
    diverse_beam.register(plugins)
    load_plugins(plugins, settings.plugin or [], trust_remote_code=settings.trust_remote_code)
    checkpoint = find_checkpoint(model_name, weights=True, revision=settings.revision, tokenizer=settings.tokenizer)
    draft_checkpoint = None
    if settings.assistant_model:
        draft_checkpoint = find_checkpoint(settings.assistant_model, weights=True, tokenizer=settings.tokenizer)
    # A model that is ruled out is told so, and not that its tokenizer is odd or that memory is short.
    for chosen in filter(None, (checkpoint, draft_checkpoint)):
        family_of(chosen)
    fixed_adapters = find_fixed(checkpoint, settings)
    source, stored = open_weights(checkpoint), getattr(checkpoint.config, "dtype", None)
    model_type = checkpoint.text_config.model_type
    kernels, precision = choose_kernels(settings, stored, quantized=source.is_quantized, model_type=model_type)
    tokenizer = checkpoint.load_tokenizer()
    vocabulary = load_vocabulary(checkpoint, tokenizer)
    if draft_checkpoint is not None:
        _check_draft(checkpoint, vocabulary, draft_checkpoint)

    followers = Followers(checkpoint, settings, kernels.device) if settings.tensor_parallel > 1 else None
    loaded = _load(checkpoint, source, kernels, precision, Shard(0, settings.tensor_parallel))
    if followers:
        followers.expect_weights(loaded.digest)
    share = share_adapter if followers else None
    adapters, terms = open_adapters(fixed_adapters, checkpoint, source, loaded.model, kernels, settings, share)
    # A draft model is small, and stays whole on the first rank.
    drafting = None
    if draft_checkpoint is not None:
        drafting = _load(draft_checkpoint, open_weights(draft_checkpoint), kernels, precision, Shard())
    all_loaded = [each for each in (loaded, drafting) if each]
    if settings.deterministic:
        for one in all_loaded:
            if reason := _why_batch_matters(one.model, kernels, settings):
                raise StartupError(f"--deterministic cannot hold for {one.checkpoint.name}: {reason}")
    layouts = [kv_layout(each.model, kernels, settings) for each in all_loaded]
    step_bytes = 0
    if kernels.device.type == "cuda":
        step_bytes = sum(largest_step_bytes(each.checkpoint, each.model, kernels, settings) for each in all_loaded)
        if terms is not None:
            # Steps with adapters have graphs of their own, and a folder's adapters are loaded later.
            step_bytes = 2 * step_bytes + folder_bytes(settings)
            require_memory(
                step_bytes, free_bytes(kernels.device), "steps and adapters need", "lower --adapter-megabytes"
            )
        logger.info("Keeping %.2f GB for the largest step", step_bytes / 1e9)
    tokens = fit_cache(settings, layouts, checkpoint.context_length, kernels.device, step_bytes, wait_for_neighbours())
    size = sum(layout.bytes_for(tokens) for layout in layouts)
    logger.info("Preparing a cache of %d tokens (%.2f GB), and the step", tokens, size / 1e9)
    if state_tokens := layouts[0].state_tokens:
        logger.info("Each sequence's recurrent state takes the room of %d tokens", state_tokens)

    model = loaded.model
    main, draft = ModelRuntime(checkpoint, model, kernels, settings, tokens, followers, terms=terms), None
    host = Host(main.lane, vocabulary, checkpoint.text_config.vocab_size, kernels.device, kernels.row_cost)
    if drafting is not None:
        draft = ModelRuntime(
            drafting.checkpoint, drafting.model, kernels, settings, tokens, slack=_DRAFT_SLACK, is_draft=True
        )
        host.draft_lane = draft.lane
        # A step's time goes to reading weights. Capped, so that a draft as large as the model still gets a try.
        host.draft_cost = min(drafting.stored_bytes / loaded.stored_bytes, 0.5)
        draft.lane.row_cost = host.draft_cost
        host.draft_reads_media = (draft.model.images, draft.model.audio) == (model.images, model.audio)
    is_lossy = precision is not Precision.EXACT or main.layout.dtype != torch.float32
    kernels.selector.warm_up(torch.zeros(1, host.vocab_size, device=kernels.device))
    for each in filter(None, (main, draft)):
        each.warm_up()
        each.check_probe(tolerance=0.25 if is_lossy else 0.002)

    generation = generation_settings(checkpoint)
    bos = generation.get("bos_token_id", tokenizer.bos_token_id)
    speech = Speech(checkpoint, generation, tokenizer, model.audio.window_frames) if model.audio else None
    defaults = model_defaults(generation, host.vocab_size, has_encoder=model.encoder is not None)
    defaults = replace(defaults, transcription=speech.defaults if speech else None)
    for each in filter(None, (main, draft)):
        each.storage.take_pages_in_background()
    return Resources(
        settings=settings,
        main=main,
        draft=draft,
        host=host,
        defaults=defaults,
        bos_token_id=bos,
        speech=speech,
        languages=read_languages(tokenizer, host.vocab_size) if model.encoder else Languages({}),
        plugins=plugins,
        grammars=GrammarCompiler(vocabulary, tokenizer),
        runtime=_describe(main, precision, settings),
        weights_digest=adapters.digest_with(loaded.digest),
        adapters=adapters,
        # No GPU has confirmed what its deterministic kernels are written to do.
        deterministic=kernels.device.type == "cpu" and not _why_batch_matters(model, kernels, settings),
        draws_as_torch=precision is Precision.EXACT and kernels.device.type == "cpu",
    )


def _why_batch_matters(model: Model, kernels: Kernels, settings: EngineSettings) -> str | None:
    if not kernels.batch_invariant:
        return f"the {kernels.name} kernels add in an order that follows the batch"
    if not model.batch_invariant:
        return "it is no built-in family, so some of its arithmetic is torch's"
    if settings.tensor_parallel > 2:
        return "the order in which three or more ranks are summed depends on a row's place in the step"
    return None


class _Loaded(NamedTuple):
    checkpoint: Checkpoint
    model: Model
    stored_bytes: int
    digest: str


def _load(
    checkpoint: Checkpoint, source: WeightSource, kernels: Kernels, precision: Precision, shard: Shard
) -> _Loaded:
    size = source.stored_bytes
    logger.info("Loading %s (%.2f GB)", checkpoint.name, size / 1e9)
    needed = bytes_once_loaded(checkpoint, source, kernels, precision) // shard.ranks
    advice = "try a smaller model" if source.is_quantized else "try a smaller model or --precision int8"
    require_memory(needed, free_bytes(kernels.device), "the weights need", advice)
    model = load_model(Weights(checkpoint, source, kernels, shard))
    return _Loaded(checkpoint, model, size, model.digest(source))


def _check_draft(main: Checkpoint, vocabulary: Vocabulary, draft: Checkpoint) -> None:
    for each in filter(read_sentence_model, (main, draft)):
        raise StartupError(f"--assistant-model is set, but {each.name} does not generate: it embeds or reranks")
    if draft.adapter is not None:
        raise StartupError(f"{draft.name} cannot draft for {main.name}: it is an adapter. Merge it into its base first")
    own = load_vocabulary(draft, draft.load_tokenizer())
    if own.pieces != vocabulary.pieces or draft.text_config.vocab_size != main.text_config.vocab_size:
        raise StartupError(f"{draft.name} cannot draft for {main.name}: its vocabulary is different")
    encoders = [getattr(each.config, "is_encoder_decoder", False) for each in (main, draft)]
    if encoders[0] != encoders[1] or (encoders[0] and draft.config.model_type != main.config.model_type):
        raise StartupError(f"{draft.name} cannot draft for {main.name}: it does not read the same kind of prompt")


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
        "cache_tokens": str(main.cache_tokens),
        "prefix_cache": str(not settings.no_prefix_cache).lower(),
    }
    if kernels.device.type == "cpu":
        runtime["threads"] = str(max(kernels.threads, torch.get_num_threads()))
    else:
        runtime |= {"gpu": torch.cuda.get_device_name(), "dtype": str(kernels.dtype).removeprefix("torch.")}
        runtime["fixed_order"] = str(kernels.batch_invariant).lower()
    if settings.assistant_model is not None:
        runtime["assistant_model"] = settings.assistant_model
    return runtime
