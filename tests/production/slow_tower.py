"""A plugin that makes each projection of a tower take a fifth of a second."""

import time

from engine_service.models.kernel_modules import KernelLinear


def register(_plugins):
    forward = KernelLinear.forward
    KernelLinear.forward = lambda self, rows: time.sleep(0.2) or forward(self, rows)
