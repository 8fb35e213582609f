import psutil
import pytest

from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.family_checks import GROWING, check_all, draw_cases
from tests.support.oracle import Oracle
from tests.support.services import wait_until


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "settings", "victim"),
    [
        ("llama-uneven", {"cache": "offloaded"}, 1),
        ("gpt2", {"cache": "dynamic", "eager": True}, 0),
        pytest.param("gpt2", {"cache": "dynamic"}, 1, marks=pytest.mark.slow),
        pytest.param("gemma3", {"eager": True}, 0, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_give_the_tokens_of_one_and_end_together(tiny, name, settings, victim):
    model, oracle = tiny(name), Oracle(tiny(name))
    cases = draw_cases(oracle, 0, 12) + GROWING[:4]
    with start_engine(model, tensor_parallel=2, assistant_model=str(model), cache_tokens=256, **settings) as engine:
        check_all(engine, oracle, cases)
        info = engine.info()
        assert (info.runtime["tensor_parallel"], info.deterministic, info.load.preemptions > 0) == ("2", True, True)
        scored = [(prompt, {"max_new_tokens": 3, "logprobs": 1, "use_cache": False}) for prompt, _ in cases[::4]]
        assert [engine.all([case])[0].outputs for case in scored] == [result.outputs for result in engine.all(scored)]

        leader = psutil.Process(engine.pid)
        ranks = [leader, *(child for child in leader.children() if "runtime.follower" in " ".join(child.cmdline()))]
        assert len(ranks) == 2
        ranks[victim].kill()
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        pytest.param("t5", "splits only .*gpt2.*llama", marks=pytest.mark.slow),
        ("llama", "at most the model's 2 KV heads"),
    ],
)
def test_what_cannot_be_split_is_refused(tiny, name, reason):
    with pytest.raises(StartupError, match=reason), start_engine(tiny(name), tensor_parallel=3):
        pass
