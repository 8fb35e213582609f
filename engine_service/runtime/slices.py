"""Long work that the engine's loop does a slice at a time, between its steps.

The work has a thread only so that it can stop midway. The loop waits while it runs, so the two never share a kernel.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import torch
from torch import Tensor

from engine_service.models import pausing

SLICE_SECONDS = 0.1
# Each holds its activations until it ends.
_MOST_BEGUN = 4
_threads = ThreadPoolExecutor(_MOST_BEGUN, "sliced")
_free_threads = threading.Semaphore(_MOST_BEGUN)


class Sliced:
    # The CPU time of the whole process while the loop has waited for slices. The watchdog counts it as the loop's.
    cpu_seconds = 0.0

    def __init__(self, work: Callable[[], Tensor]) -> None:
        self.result: Future[Tensor] = Future()
        self._work, self._has_begun, self._is_abandoned, self._deadline = work, False, False, 0.0
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def advance(self, deadline: float) -> bool:
        """Runs until its first pause after this `time.monotonic`. Returns whether it has ended."""
        if self.result.done():
            return True
        self._deadline = deadline
        if self._has_begun:
            self._go.release()
        elif time.monotonic() < deadline and _free_threads.acquire(blocking=False):
            self._has_begun = True
            _threads.submit(self._run, torch.get_num_threads())
        else:
            return False
        has_paused = False
        while not has_paused:
            before = time.process_time()
            has_paused = self._paused.acquire(timeout=SLICE_SECONDS)
            Sliced.cpu_seconds += time.process_time() - before
        return self.result.done()

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._has_begun:
            self.advance(0)
        self.result.cancel()

    def _run(self, threads: int) -> None:
        try:
            torch.set_num_threads(threads)
            with torch.inference_mode(), pausing.pausing_with(self._pause):
                self.result.set_result(self._work())
        except CancelledError:
            self.result.cancel()
        except BaseException as error:
            self.result.set_exception(error)
        _free_threads.release()
        self._paused.release()

    def _pause(self) -> None:
        if time.monotonic() >= self._deadline:
            self._paused.release()
            self._go.acquire()
            if self._is_abandoned:
                raise CancelledError
