"""Real checkpoints, through both services. They are downloaded on first use."""

import pytest

from tandem_client import Client
from tests.support import services


@pytest.fixture(scope="module")
def client(model):
    """Each module has a fixture `model`."""
    with services.serve(model, device="cpu", cache_tokens=8192) as address, Client(address) as connected:
        yield connected
