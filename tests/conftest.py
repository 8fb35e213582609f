import functools

import pytest

from tests.support.excuses import pytest_sessionfinish, pytest_terminal_summary, pytest_testnodedown  # noqa: F401


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint by its name in tests/support/tiny.py."""
    from tests.support.tiny import save_tiny

    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))
