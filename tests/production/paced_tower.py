"""A plugin under which the first picture never ends, and each later one takes several slices."""

import itertools
import logging
import time

from engine_service.models.pausing import may_pause
from engine_service.runtime.slices import SLICE_SECONDS, Sliced

logger, pictures = logging.getLogger("engine_service"), itertools.count()


def paced(work):
    is_first = next(pictures) == 0
    logger.info("The tower is held")
    try:
        for _ in itertools.count() if is_first else range(2):
            time.sleep(SLICE_SECONDS * 0.6)
            may_pause()
    finally:
        logger.info("The tower has stopped")
    return work()


def register(_plugins):
    begin = Sliced.__init__
    Sliced.__init__ = lambda self, work: begin(self, lambda: paced(work))
