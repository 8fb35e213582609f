"""docker/, as far as it can be checked with no Docker engine and no cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from tandem.settings.listen import ListenSettings
from tandem_cli.app import app
from tandem_client import Client
from tests.production import cluster
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
TARGETS = {"preprocess": "preprocess", "engine-cpu": "engine", "engine-cuda": "engine"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def instructions(target):
    """Those of a stage and of the stages that it builds on, as pairs of a keyword and the rest."""
    stages = {}
    for keyword, rest in re.findall(r"^([A-Z]+) (.*)$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE):
        if keyword == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, []))
        else:
            stage.append((keyword, rest))
    return stages[target]


def image_environment(target):
    return dict(pair.split("=") for keyword, rest in instructions(target) if keyword == "ENV" for pair in rest.split())


def assert_flags_exist(command, names):
    known = {parameter.envvar for parameter in typer.main.get_command(app).commands[command].params}
    assert set() < {name for name in names if name.startswith("TANDEM_")} <= known


@pytest.mark.parametrize("target", TARGETS)
def test_each_image_runs_its_service_as_no_root_with_a_health_check(target):
    last = dict(instructions(target))
    assert int(last["USER"]) > 0
    assert json.loads(last["ENTRYPOINT"]) == ["tandem", TARGETS[target]]
    assert json.loads(last["HEALTHCHECK"].partition("CMD")[2]) == ["tandem", "health"]
    assert_flags_exist(TARGETS[target], image_environment(target))


def test_the_health_command_tells_ready_from_alive_from_absent(front, new_front):
    assert tandem("health", "--target", front, env={"TANDEM_API_KEY": "two keys"}).stdout == "SERVING\n"
    alone = new_front()
    assert_one_line_failure(tandem("health", "--target", alone), "not serving")
    assert tandem("health", "--liveness", "--target", alone).returncode == 0
    alone.process.kill()
    assert_one_line_failure(tandem("health", "--liveness", "--target", alone), "No service answers")


def test_the_compose_file_is_valid_and_insists_on_keys():
    command = [cluster.tool("docker-compose"), "-f", DOCKER / "compose.yaml", "config", "--format", "json"]
    bare = {"PATH": os.environ["PATH"], "HOME": str(Path.home())}
    # A variable that is merely unset is named too, in a warning.
    keyless = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert keyless.returncode != 0 and "_API_KEY" in keyless.stderr
    found = json.loads(run(*command, env=bare | {"TANDEM_API_KEY": "a", "TANDEM_ENGINE_API_KEY": "b"}))["services"]
    for name, service in found.items():
        assert TARGETS[service["build"]["target"]] == name
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert_flags_exist(name, service["environment"])
    assert (
        found["preprocess"]["environment"]["TANDEM_ENGINE_API_KEY"] == found["engine"]["environment"]["TANDEM_API_KEY"]
    )


def test_both_manifests_give_the_engine_shared_memory():
    assert yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["engine"]["shm_size"] == "1gb"
    manifests = yaml.safe_load_all((DOCKER / "kubernetes/engine.yaml").read_text())
    (pod,) = (each["spec"]["template"]["spec"] for each in manifests if each["kind"] == "Deployment")
    (name,) = (mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod["volumes"]


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_the_manifests_fit_kubernetes_types_and_the_services_flags(tmp_path):
    rendered = list(yaml.safe_load_all(run(cluster.tool("kubectl"), "kustomize", DOCKER / "kubernetes")))
    for manifest in rendered:
        # Passing through Kubernetes' own types drops a field that they lack, and fails on a wrong type.
        (tmp_path / "one.json").write_text(json.dumps(manifest))
        flags = ["--local", "--validate=false", "--output-version", manifest["apiVersion"], "-o", "json"]
        assert contains(json.loads(run(cluster.tool("kubectl-convert"), "-f", tmp_path / "one.json", *flags)), manifest)
    specs = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in rendered}
    assert specs["Service", "tandem-engine"]["clusterIP"] == "None"
    for command in ("engine", "preprocess"):
        name = f"tandem-{command}"
        pod = specs["Deployment", name]["template"]
        (container,) = pod["spec"]["containers"]
        assert specs["Service", name]["selector"] == pod["metadata"]["labels"]
        assert specs["HorizontalPodAutoscaler", name]["scaleTargetRef"]["name"] == name
        assert pod["spec"]["terminationGracePeriodSeconds"] > ListenSettings.drain_seconds + 5
        assert {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")} == {50051}
        assert_flags_exist(command, [variable["name"] for variable in container["env"]])


def install(target, folder):
    """Runs the stage's pip commands in a new environment, on only the files that the build would be given."""
    source = folder / "src"
    source.mkdir(parents=True)
    for name in re.findall(r"^!(.*)$", (DOCKER / "Dockerfile.dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    run(sys.executable, "-m", "venv", folder / "env")
    path = {"PATH": f"{folder / 'env/bin'}:{os.environ['PATH']}"}
    for keyword, rest in instructions(target):
        if keyword == "RUN" and rest.startswith("pip "):
            # With TORCH_INDEX unset, pip's own configuration says where torch comes from.
            run("sh", "-c", rest.replace("/src", shlex.quote(str(source))), env=os.environ | path)
    return folder / "env/bin/tandem"


@pytest.mark.slow
def test_the_images_commands_install_and_serve_in_clean_environments(llama, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    started = []
    for target in ("engine-cpu", "preprocess"):
        program = install(target, tmp_path / target)
        monkeypatch.setattr(services, "TANDEM", [str(program)])
        env = {name: value.replace("/cache", f"{tmp_path}/cache") for name, value in image_environment(target).items()}
        env |= {"TANDEM_HOST": "127.0.0.1", "TANDEM_METRICS_PORT": "0", "TANDEM_CACHE_TOKENS": "512"}
        started.append(start(services.start(TARGETS[target], llama, env=env, engine=started or None)))
        assert run(program, "health", "--target", started[-1]) == "SERVING\n"
        assert any(program.parents[1].glob("lib/*/site-packages/torch")) == (target == "engine-cpu")
    client = Client(started[-1])
    assert client.generate("the fox", max_new_tokens=3, eos_token_id=[]).usage.generated_tokens == 3
    assert client.info().runtime["kernels"] != "reference"
