"""Starts the ranks of a split model or finds those that torchrun started, and makes them end together.

Apart from the steps, the first rank has a lifeline to each of the others. Both ends always wait to read it, so either
learns at once that the other has died, even in the middle of loading or of a sum that will never complete.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from pydantic import BaseModel

from tandem.errors import first_line
from tandem.settings.engine import Device, EngineSettings
from tandem.settings.torchrun import local_ranks, torchrun_placement, torchrun_ranks

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 2.0
# A machine that vanishes closes no socket.
_SILENCE_BETWEEN_MACHINES = timedelta(seconds=60)
# The others wait for their next step for as long as the engine is idle.
_FOREVER = timedelta(days=3650)
_END_SECONDS = 5.0


class Word(IntEnum):
    """What goes along a lifeline. Each other rank answers each word of the first."""

    GO_ON = 0
    # From the first rank: the engine has drained. From another: it got a signal, so the engine should drain.
    STOP = 1
    FAILED = 2


class LocalRank(BaseModel):
    """What a rank that the engine starts reads from its standard input."""

    model: str
    settings: EngineSettings
    rank: int
    # The file through which the ranks find each other.
    meeting_place: str


def join(settings: EngineSettings, rank: int, meeting_place: str = "env://") -> Any:
    """Waits for all the ranks, and returns the group of the lifelines. Steps use torch's default group."""
    is_one_machine = local_ranks(settings) == settings.tensor_parallel
    if is_one_machine:
        # Nothing else should be able to reach their sockets.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    on_gpu = settings.device is not Device.CPU and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, meeting_place, _FOREVER, world_size=settings.tensor_parallel, rank=rank)
    lifelines = dist.new_group(backend="gloo", timeout=_FOREVER if is_one_machine else _SILENCE_BETWEEN_MACHINES)
    # The first rank removes the meeting place once it has joined, and a slower one may still be reading it.
    dist.all_reduce(torch.zeros(1), group=lifelines)
    return lifelines


def say(word: Word, rank: int, lifelines: Any) -> None:
    dist.send(torch.tensor([word]), rank, lifelines)


def listen(rank: int, lifelines: Any) -> Word:
    """Raises RuntimeError if that rank has died, or is silent."""
    word = torch.zeros(1, dtype=torch.int64)
    dist.recv(word, rank, lifelines)
    return Word(int(word))


def end_at_once(problem: str) -> NoReturn:
    """An ordinary exit would wait for the thread that is stuck in a sum."""
    logger.critical("%s, so the engine ends", problem)
    os._exit(1)


@contextmanager
def leading_ranks(model: str, settings: EngineSettings) -> Iterator[None]:
    """For the first rank. The others run for as long as the block does, and fail if it raises."""
    if settings.tensor_parallel == 1:
        if (started := torchrun_ranks() or 1) > 1:
            logger.warning("Under torchrun, this engine holds a whole model; --tensor-parallel %d splits it", started)
        yield
        return
    with ExitStack() as stack:
        if torchrun_placement(settings):
            logger.info("Waiting for the other %d ranks", settings.tensor_parallel - 1)
            group = join(settings, 0)
        else:
            group = stack.enter_context(_local_ranks(model, settings))
        lifelines, last_word = _Lifelines(group, settings.tensor_parallel), Word.FAILED
        try:
            yield
            last_word = Word.STOP
        finally:
            lifelines.end(last_word)


@contextmanager
def _local_ranks(model: str, settings: EngineSettings) -> Iterator[Any]:
    has_joined = threading.Event()

    def watch_until_joined(rank: int, process: subprocess.Popen[str]) -> None:
        process.wait()
        if not has_joined.is_set():
            end_at_once(f"Rank {rank} has died")

    with ExitStack() as processes:
        with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
            place = f"file://{folder}/ranks"
            try:
                for rank in range(1, settings.tensor_parallel):
                    command = [sys.executable, "-P", "-m", "engine_service.runtime.follower"]
                    # Leaving its context closes its input, at which it ends.
                    process = processes.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, text=True))
                    orders = LocalRank(model=model, settings=settings, rank=rank, meeting_place=place)
                    print(orders.model_dump_json(), file=process.stdin, flush=True)
                    threading.Thread(target=watch_until_joined, args=(rank, process), daemon=True).start()
                group = join(settings, 0, place)
            finally:
                has_joined.set()
        yield group


class _Lifelines:
    def __init__(self, group: Any, ranks: int) -> None:
        self._group, self._others = group, range(1, ranks)
        self._last_word, self._is_ending = Word.FAILED, threading.Event()
        self._has_asked_to_stop = False
        self._threads = [threading.Thread(target=self._watch, args=(rank,), daemon=True) for rank in self._others]
        self._threads.append(threading.Thread(target=self._beat, daemon=True))
        for thread in self._threads:
            thread.start()

    def end(self, word: Word) -> None:
        self._last_word = word
        self._is_ending.set()
        # A thread that is inside torch when Python ends would abort the process.
        for thread in self._threads:
            thread.join(_END_SECONDS)

    def _beat(self) -> None:
        while not self._is_ending.wait(_BEAT_SECONDS):
            self._tell_all(Word.GO_ON)
        self._tell_all(self._last_word)

    def _tell_all(self, word: Word) -> None:
        for rank in self._others:
            # `_watch` reports a rank that is gone.
            with suppress(RuntimeError):
                say(word, rank, self._group)

    def _watch(self, rank: int) -> None:
        try:
            while True:
                if listen(rank, self._group) is Word.STOP and not self._has_asked_to_stop:
                    self._has_asked_to_stop = True
                    logger.info("Rank %d was told to stop", rank)
                    if not self._is_ending.is_set():
                        os.kill(os.getpid(), signal.SIGTERM)
        except RuntimeError as error:
            if not self._is_ending.is_set():
                end_at_once(f"Rank {rank} has died or fallen silent ({first_line(error)})")
