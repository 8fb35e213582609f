"""The comparison with an earlier commit: whose source runs, and when a run fails."""

import shutil
import subprocess
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import __main__ as command
from benchmarks import baseline, results
from benchmarks.jobs import Job, Outcome
from benchmarks.peers import setup
from benchmarks.systems.catalog import SYSTEMS, System
from benchmarks.systems.process import REPOSITORY, SystemFailedError

PACKAGES = ("tandem", "tandem_cli", "preprocess_service", "engine_service", "clients/python/tandem_client")
COMMIT = "abcdef0123"


@pytest.fixture
def commit_source(tmp_path, monkeypatch):
    """Commits a copy of some packages, each changed to leave a file when imported, and gives that commit's system."""
    clone = tmp_path / "clone"
    monkeypatch.setattr(setup, "HOME", tmp_path / "cache")
    monkeypatch.setenv("GIT_DIR", str(clone / ".git"))

    def commit(packages):
        for package in packages:
            shutil.copytree(REPOSITORY / package, clone / package, ignore=shutil.ignore_patterns("__pycache__"))
            with (clone / package / "__init__.py").open("a") as file:
                print(f"open({str(tmp_path)!r} + f'/{{__name__}}.imported', 'w').close()", file=file)
        (clone / "benchmarks").mkdir()
        (clone / "benchmarks" / "__init__.py").write_text("raise SystemExit('the benchmarks of the commit ran')")
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "--message", "Earlier"]):
            subprocess.run([*git, *arguments], cwd=clone, check=True, capture_output=True)
        return replace(SYSTEMS["tandem-exact"], commit=baseline.find_commit("HEAD"))

    return commit


def test_the_baseline_runs_its_own_client_and_services_and_ends_them_after_a_failure(commit_source, tiny, tmp_path):
    others = set(psutil.Process().children(recursive=True))
    with commit_source(PACKAGES).start(str(tiny("llama"))) as runner:
        started = set(psutil.Process().children(recursive=True)) - others
        assert len(runner.run(Job(3, prompts=[[5, 6, 7]])).token_ids[0]) == 3
        with pytest.raises(SystemFailedError, match="max_new_tokens"):
            runner.run(Job(-1, prompts=[[5, 6, 7]]))
    imported = {path.stem for path in tmp_path.glob("*.imported")}
    assert imported == {package.rpartition("/")[2] for package in PACKAGES}
    _, alive = psutil.wait_procs(started, timeout=10)
    assert len(started) >= 3 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_commit_that_lacks_a_service_does_not_borrow_the_installed_one(commit_source):
    system = commit_source([package for package in PACKAGES if package != "engine_service"])
    with pytest.raises(SystemFailedError, match="engine_service would not be imported"), system.start("unused"):
        pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on stand-ins. The baseline takes a second; the working tree, a given time at each start."""
    monkeypatch.setattr("benchmarks.texts.prompt", lambda model, length, rng, task: [0] * length)
    monkeypatch.setattr(baseline, "find_commit", lambda revision: None if revision == "nowhere" else COMMIT)
    monkeypatch.setattr(System, "set_up", lambda system, model: None)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr(command, "REPOSITORY", tmp_path)

    def run(own_seconds, *flags, baseline_missing=False):
        def start(system, model):
            if system.commit and baseline_missing:
                raise setup.MissingError("no git")
            seconds = 1 if system.commit else own_seconds.pop(0)
            return nullcontext(SimpleNamespace(about="", run=lambda job: Outcome(seconds, [[0] * job.new_tokens])))

        monkeypatch.setattr(System, "start", start)
        chosen = ["--workloads", "beam", "--systems", "tandem-int8", "--results", str(tmp_path / "results.json")]
        monkeypatch.setattr("sys.argv", ["benchmarks", *chosen, *flags])
        return command.main()

    return run


@pytest.mark.parametrize(
    ("own_seconds", "status", "cells"),
    [
        ([1], 0, "64.0 | 64.0 | 1.00× (1.00–1.00) | 5 | level |"),
        ([0.5], 0, "128 | 64.0 | 2.00× (2.00–2.00) | 5 | faster |"),
        ([2, 1], 0, "64.0 | 64.0 | 1.00× (1.00–1.00) | 10 | level; at first 0.50× (0.50–0.50) |"),
        ([2, 4], 1, "16.0 | 64.0 | 0.25× (0.25–0.25) | 10 | slower; at first 0.50× (0.50–0.50) |"),
    ],
)
def test_a_run_fails_when_a_workload_is_slower_twice(run, capsys, own_seconds, status, cells):
    assert run(list(own_seconds), "--baseline-only") == status
    assert f"| beam | int8 | abcdef0 | {cells}" in capsys.readouterr().out


def test_a_run_fails_when_the_baseline_cannot_be_run(run, capsys):
    assert run([1], "--baseline-only", baseline_missing=True) == 1
    assert baseline.NOT_COMPARED in capsys.readouterr().out


def test_an_unknown_revision_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run([], "--baseline", "nowhere")
    assert "--baseline: this clone has no revision 'nowhere'" in capsys.readouterr().err


def test_the_baseline_is_saved_but_stays_out_of_the_docs_and_their_figures(run, tmp_path):
    page = tmp_path / "docs" / "performance.md"
    page.parent.mkdir()
    page.with_name("measurements.md").touch()
    page.write_text("".join(f"<!-- {name} --><!-- /{name} -->" for name in ("ratios", "rates", "versions")))
    results.save(tmp_path / "results.json", "single against the baseline", 7, {})
    assert run([0.5]) == 0
    assert "| Tandem, int8 | 128 ±0% |" in page.read_text() and "baseline" not in page.read_text()
    assert run([0.25], "--baseline-only") == 0
    saved = results.load(tmp_path / "results.json")
    assert saved["beam"]["figures"] == {"tandem-int8": {"about": "", "rates": [128] * 5}}
    assert saved["beam against the baseline"]["figures"]["int8"]["ratio"]["median"] == 4
