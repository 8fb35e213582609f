"""Places, bytes and threads are shared between callers."""

import asyncio
import random
import threading

import pytest

from tandem.errors import RequestError
from tandem.serving.admission import Admission
from tandem.serving.threads import SharedThreads


def fill(admission, key, size=0):
    count = 0
    with pytest.raises(RequestError, match="full"):
        while True:
            admission.enter(size, key=key)
            count += 1
    return count


@pytest.mark.parametrize(("places", "size"), [(64, 0), (10_000, 2**20)])
def test_a_key_that_fills_the_server_leaves_room_for_others(places, size):
    admission = Admission(places, 64)
    assert [fill(admission, key, size) for key in ("a", "b", "c", "a", "")] == [64, 4, 2, 0, 0]


def test_the_spare_is_never_passed_and_all_comes_back():
    rng, admission, held = random.Random(0), Admission(64, 64), []
    for _ in range(5000):
        if held and rng.random() < 0.3:
            held.pop(rng.randrange(len(held)))[0].close()
        size, count = rng.randrange(2**21), rng.randint(1, 3)
        try:
            held.append((admission.place(size, count, key=rng.choice("aaaaaaaabcdefgh")), size))
        except RequestError:
            continue
        assert admission.requests <= 72 and sum(size for _, size in held) <= 72 * 2**20
    for place, _ in held:
        place.close()
    assert fill(admission, "a", 2**20) == 64


@pytest.mark.parametrize("cancels", [False, True])
def test_a_backlog_holds_up_only_its_own_caller(cancels):
    async def main():
        threads, gate, begun = SharedThreads("test", 2), threading.Event(), threading.Semaphore(0)

        def work():
            begun.release()
            return gate.wait(30)

        backlog = [asyncio.create_task(threads.run(work, "busy")) for _ in range(20)]
        for _ in range(2):
            await asyncio.to_thread(begun.acquire)
        for task in backlog[: 2 * cancels]:
            task.cancel()
        await asyncio.sleep(0.05)
        try:
            assert await asyncio.wait_for(threads.run(lambda: 7, "other"), 20) == 7
        finally:
            gate.set()
        assert all(await asyncio.gather(*backlog[2:]))

    asyncio.run(main())
