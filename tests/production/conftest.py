from contextlib import ExitStack

import pytest

from tests.preprocess_service.fixtures import *  # noqa: F403
from tests.production import cluster
from tests.support.services import wait_until


class Trap:
    """The test's side of faults.py."""

    def __init__(self, folder):
        self._folder, self.env = folder, {"TANDEM_TEST_TRAP": str(folder)}

    def at(self, length):
        return {"stopping_criteria": [{"name": "trap", "arguments": f'{{"length": {length}}}'}]}

    def arm(self, action="block"):
        """Lets a caught engine go only afterwards, or it could take several steps in between."""
        held = list(self._folder.glob("caught-*"))
        (self._folder / "draft").write_text(action)
        (self._folder / "draft").rename(self._folder / "armed")
        for file in held:
            file.unlink()

    def caught(self, *engines):
        (found,) = wait_until(lambda: list(self._folder.glob("caught-*")))
        return next(engine for engine in engines if found.name == f"caught-{engine.process.pid}")

    def release(self):
        for file in self._folder.iterdir():
            file.unlink()


@pytest.fixture(scope="session")
def trap(tmp_path_factory):
    return Trap(tmp_path_factory.mktemp("trap"))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture
def start():
    """Keeps a service for the rest of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def new_engine(start, llama, trap):
    yield lambda **values: start(cluster.engine(llama, trap.env, **values))
    trap.release()


@pytest.fixture
def new_front(start, llama):
    return lambda *engines, **values: start(cluster.front(llama, *engines, **values))
