import pytest

from tests.support.family_checks import check_bits, check_every_mode, check_tokens

NAMES = ["gemma4", "gemma4-mixture", "deepseek-v3", "deepseek-v3-light"]


@pytest.mark.parametrize("name", NAMES)
def test_tokens(tiny, name):
    check_tokens(tiny(name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), name)


@pytest.mark.parametrize("name", ["gemma4", "deepseek-v3"])
def test_bits(tiny, name):
    check_bits(tiny(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_two_ranks(tiny, name):
    check_tokens(tiny(name), name, tensor_parallel=2)
