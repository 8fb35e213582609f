from contextlib import contextmanager

import pytest

from tests.preprocess_service.scripted_engine import scripted_front
from tests.support import agents
from tests.support.fronts import *  # noqa: F403


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return agents.save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def agent(shared, agent_model):
    """A real pair, which recites what a test tells it to."""
    return shared("agent", lambda: agents.serve_agent(agent_model, api_key=agents.KEY, cors_origin=agents.ORIGIN))


@pytest.fixture
def puppet(shared, agent_model):
    """The same preprocessor on a scripted engine, to see what reaches an engine and to break a stream."""

    @contextmanager
    def start():
        with scripted_front(agent_model, http_port=0, max_held_megabytes=64, max_unread_megabytes=1) as front:
            yield agents.with_clients(front, "scripted")

    front = shared("puppet", start)
    front.engine.reset()
    return front
