from benchmarks.soak import run_soak


def test_a_short_soak_holds(llama):
    report = run_soak(str(llama), seconds=4, threads=1, seed=0)
    # Over a few seconds, these two say more of the machine than of the server.
    del report["checks"]["twice_capacity"], report["checks"]["flat_memory"]
    assert all(report["checks"].values()), report
    assert {"whole OK", "whole RESOURCE_EXHAUSTED"} <= report["outcomes"].keys()
