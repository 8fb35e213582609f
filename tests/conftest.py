import functools

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint by its name in tests/support/tiny.py."""
    from tests.support.tiny import save_causal

    return functools.cache(lambda name: save_causal(name, tmp_path_factory.mktemp(name)))
