import pytest

from tests.support.engines import start_engine
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def llama(tiny):
    """The tiny Llama, drafting for itself so that drafts are accepted, with the tests' plugins."""
    model = tiny("llama")
    with start_engine(model, assistant_model=str(model), plugin=["tests.support.plugins"], step_tokens=48) as engine:
        yield engine


@pytest.fixture(scope="session")
def oracle(tiny):
    return Oracle(tiny("llama"))
