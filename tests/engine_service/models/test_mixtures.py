import pytest

from tests.support.family_checks import check_bits, check_every_mode, check_tokens


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3-moe-sparse", "mixtral"])
def test_tokens(tiny, name):
    check_tokens(tiny(name), name)


@pytest.mark.parametrize("name", ["qwen3-moe", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), name)


def test_bits(tiny):
    check_bits(tiny("qwen3-moe"))
