import functools
import os

import pytest
import torch

from tests.support.excuses import pytest_sessionfinish, pytest_terminal_summary, pytest_testnodedown  # noqa: F401

if not torch.cuda.is_available():
    # Read when Triton is imported, which any test file may cause through transformers.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint by its name in tests/support/tiny.py."""
    from tests.support.tiny import save_tiny

    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))
