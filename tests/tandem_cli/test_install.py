"""What `pip install` gives, away from the checkout."""

import email
import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import services

ROOT = Path(__file__).parents[2]
PACKAGES = ["tandem", "tandem_cli", "preprocess_service", "engine_service", "clients/python/tandem_client"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def pulled_by(wheel, extra):
    """The distributions that an install needs, by the wheel's metadata and that of what is installed here."""
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA")))
    own = email.message_from_bytes(metadata).get_all("Requires-Dist")
    seen, waiting = set(), [("tandem-llm", extra)]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) not in seen:
            seen.add((name, extra))
            for need in map(Requirement, own if name == "tandem-llm" else importlib.metadata.requires(name) or []):
                if need.marker is None or need.marker.evaluate({"extra": extra}):
                    waiting += [(canonicalize_name(need.name), each) for each in need.extras or [""]]
    return {name for name, _ in seen}


def test_only_the_engine_pulls_torch(wheel):
    assert pulled_by(wheel, "").isdisjoint({"torch", "transformers"})
    assert pulled_by(wheel, "preprocess") & {"torch", "transformers"} == {"transformers"}
    assert "torch" in pulled_by(wheel, "serve")


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(wheel, front, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    for package in map(ROOT.joinpath, PACKAGES):
        for source in package.rglob("*.*"):
            assert "__pycache__" in source.parts or (tmp_path / "site" / source.relative_to(package.parent)).exists()
    away = {"cwd": tmp_path, "env": services.environment({"PYTHONPATH": str(tmp_path / "site")})}
    assert run(sys.executable, "-c", "import tandem_client as c; print(c.__file__)", **away).startswith(str(tmp_path))
    assert run(tmp_path / "site/bin/tandem", "generate", "a", "--target", front, **away) == "ok\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment_serves(wheel, tiny, tmp_path, monkeypatch, source):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    run(tmp_path / "env/bin/pip", "install", "--constraint", ROOT / "constraints-dev.txt", f"tandem-llm[serve] @ {url}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(services, "TANDEM", [str(tmp_path / "env/bin/tandem")])
    with services.serve(tiny("llama")) as server:
        answer = run(*services.TANDEM, "generate", "the fox", "--max-new-tokens", "3", "--json", "--target", server)
    assert '"generated_tokens": 3' in answer
