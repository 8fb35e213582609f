"""A plugin that makes the CPU's backend behave as a GPU's does: it answers late, and replays recordings."""

from engine_service.device.selector import Selector
from engine_service.kernels.cpu import kernels


class LateSelector(Selector):
    answers_late = True

    def __init__(self, _library):
        pass


def record(_kernels, work, max_rows):
    """As with a graph, there is one place for the results."""
    places = []

    def replay(rows):
        results = work(rows)
        places[:] = places or [result.new_empty(max_rows, *result.shape[1:]) for result in results]
        for place, result in zip(places, results, strict=True):
            place[:rows] = result
        return tuple(places)

    return replay


def patch(set_attribute):
    set_attribute(kernels, "CpuSelector", LateSelector)
    set_attribute(kernels.CpuKernels, "record", record)


def register(_plugins):
    patch(setattr)
