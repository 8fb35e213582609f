"""A tensor-parallel rank other than the first: it repeats that one's steps, and its changes to the cache."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

import torch

from engine_service.adapters.opening import slot_count
from engine_service.kernels.adapted import with_adapters
from engine_service.kernels.interface import Kernels
from engine_service.kernels.paging import RowBuffers
from engine_service.models.base import Model
from engine_service.models.loading import load_model
from engine_service.runtime import rank_messages as messages
from engine_service.runtime.backend import choose_kernels
from engine_service.runtime.capacity import kv_layout, make_storage
from engine_service.runtime.rank_adapters import FollowedAdapters
from engine_service.runtime.rank_messages import Orders, Readiness, Sizes
from engine_service.runtime.ranks import LocalRank, Word, join, listen, say
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Shard, Weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import first_line
from tandem.settings.engine import EngineSettings
from tandem.settings.torchrun import Placement

logger = logging.getLogger(__name__)

# When the first rank ends, a step fails here a moment before or after the lifeline says why.
_LIFELINE_SECONDS = 1.0


def follow(model: str, settings: EngineSettings, placement: Placement, meeting_place: str = "env://") -> NoReturn:
    """Ends the process when the first rank ends, with status 0 only if that one stopped in good order."""
    lifelines = join(settings, placement.rank, meeting_place)
    # The first rank needs this one until it has drained, so a signal is only passed on.
    is_signalled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: is_signalled.set())
    # Python runs signal handlers on the main thread alone, so that one keeps the lifeline, which wakes it often.
    threading.Thread(target=_work_or_exit, args=(model, settings, placement), name="steps", daemon=True).start()
    try:
        while (word := listen(0, lifelines)) is Word.GO_ON:
            say(Word.STOP if is_signalled.is_set() else Word.GO_ON, 0, lifelines)
    except RuntimeError:
        word = Word.FAILED
    if word is Word.FAILED:
        logger.critical("Rank 0 has failed or fallen silent, so rank %d ends; see the log of rank 0", placement.rank)
    os._exit(0 if word is Word.STOP else 1)


def _work_or_exit(name: str, settings: EngineSettings, placement: Placement) -> None:
    try:
        _work(name, settings, placement)
    except BaseException:
        threading.Event().wait(_LIFELINE_SECONDS)
        logger.critical("Rank %d has failed", placement.rank, exc_info=True)
        os._exit(1)


@torch.inference_mode()
def _work(name: str, settings: EngineSettings, placement: Placement) -> None:
    readiness, sizes = Readiness(version=version("tandem-llm"), settings=settings), None
    adapters = FollowedAdapters()
    try:
        checkpoint = find_checkpoint(name, weights=True, revision=settings.revision, tokenizer=settings.tokenizer)
        source, stored = open_weights(checkpoint), getattr(checkpoint.config, "dtype", None)
        kernels, _ = choose_kernels(
            settings,
            stored,
            placement.local_rank,
            quantized=source.is_quantized,
            model_type=checkpoint.text_config.model_type,
        )
        model = load_model(Weights(checkpoint, source, kernels, Shard(placement.rank, settings.tensor_parallel)))
        readiness.weights_digest = model.digest(source)
        if slots := slot_count(checkpoint, settings):
            adapters.prepare(model, kernels, slots)
        adapters.start()
        layout, sizes = kv_layout(model, kernels, settings), _receive_sizes()
        storage = make_storage(settings, layout, sizes.cache_tokens, kernels.device, is_split=True)
    except Exception as error:
        readiness.problem = first_line(error)[:1000]
        adapters.start()
        sizes = sizes or _receive_sizes()
    messages.exchange_readiness(readiness)
    if readiness.problem is not None:
        return  # The first rank reports it, and ends them all.
    buffers = RowBuffers(layout, storage.blocks, sizes.max_rows, sizes.max_table_entries)
    bare = adapted = _compile_step(model, kernels, buffers, settings)
    if adapters.table is not None:
        adapted = _compile_step(model, with_adapters(kernels, adapters.table, buffers), buffers, settings)
    storage.take_pages_in_background()
    while True:
        orders = Orders(*messages.receive(len(Orders._fields)))
        for method, arguments in messages.read_storage_calls(orders.storage_calls):
            getattr(storage, method)(*arguments)
        if len(orders.buffers):
            buffers.restore(orders.buffers)
            step = adapted if buffers.has_adapters else bare
            with adapters.in_use():
                step(*messages.receive_arguments(orders.arguments, kernels.device))


def _receive_sizes() -> Sizes:
    (numbers,) = messages.receive(1)
    return Sizes(*numbers.tolist())


def _compile_step(model: Model, kernels: Kernels, buffers: RowBuffers, settings: EngineSettings) -> Callable[..., Any]:
    """It must take the arguments, and make the sums, of the step that the first rank gives to `Followers.lead`."""
    stack = model.decoder
    return kernels.eager_step(stack.forward, buffers) if settings.eager else stack.compile(kernels, buffers)[0]


def _follow_parent() -> None:
    def end_with_parent() -> None:
        sys.stdin.read()
        os._exit(1)

    # Ctrl-C reaches the whole process group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    given = LocalRank.model_validate_json(sys.stdin.readline())
    threading.Thread(target=end_with_parent, daemon=True).start()
    # The parent shares this log and tells of its own failure, so only a failure of this rank is worth a line.
    logger.addFilter(lambda record: record.exc_info is not None)
    placement = Placement(given.rank, local_rank=given.rank, local_ranks=given.settings.tensor_parallel)
    follow(given.model, given.settings, placement, given.meeting_place)


if __name__ == "__main__":
    _follow_parent()
