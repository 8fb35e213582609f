"""Two preprocessors and two engines behind Traefik, and an engine killed in mid-stream in each mode."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from tests.production import cluster
from tests.production.calls import PROMPT, joined, request, stub
from tests.support import services

MODES = {
    "greedy": {"output": {"logprobs": 2, "prompt_logprobs": 1}, "stop_strings": {"values": ["e never said"]}},
    "sample": {"do_sample": True, "seed": 3, "num_return_sequences": 3},
    "beam search": {"num_beams": 3, "num_return_sequences": 2},
    "beam sample": {"num_beams": 3, "do_sample": True, "seed": 4},
    "draft model": {"use_assistant": True},
    "prompt lookup": {"prompt_lookup_num_tokens": 3, "do_sample": True, "seed": 5},
    "guidance": {"guidance_scale": 2},
    "constraint": {"constraint": {"regex": "[a-zé日 ]{400}"}},
    "plugin": {"custom_generate": {"name": "second_best"}},
}
TOKENS, KILLED_AT = 90, 60


def traefik(folder, port, fronts):
    servers = [{"url": f"h2c://{each}"} for each in fronts]
    routes = {
        "routers": {"tandem": {"rule": "PathPrefix(`/`)", "service": "tandem"}},
        "services": {"tandem": {"loadBalancer": {"servers": servers}}},
    }
    (folder / "routes.yaml").write_text(json.dumps({"http": routes}))
    flags = [f"--entrypoints.grpc.address=127.0.0.1:{port}", f"--providers.file.filename={folder / 'routes.yaml'}"]
    quiet = ["--global.checknewversion=false", "--global.sendanonymoususage=false"]
    return subprocess.Popen([cluster.tool("traefik"), *flags, *quiet], cwd=folder)


class Deployment:
    def __init__(self, stack, model, draft, trap, folder):
        plugins = [cluster.PLUGINS, "tests.support.plugins"]
        settings = {"assistant_model": str(draft), "plugin": plugins}
        self._new_engine = lambda port: stack.enter_context(cluster.engine(model, trap.env, port=port, **settings))
        self.engines = [self._new_engine(0) for _ in range(2)]
        self.fronts = [stack.enter_context(cluster.front(model, *self.engines)) for _ in range(2)]
        port = services.free_port()
        stack.callback(stack.enter_context(traefik(folder, port, self.fronts)).kill)
        self.address = f"127.0.0.1:{port}"
        services.wait_until(lambda: services.is_serving(self.address))

    def replace(self, engine):
        self.engines[self.engines.index(engine)] = self._new_engine(engine.port)
        link = f'tandem_link_up{{engine="{engine}"}}'
        services.wait_until(lambda: all(front.metrics()[link] for front in self.fronts))


@pytest.fixture(scope="module", params=["llama", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def deployment(request, tiny, trap, tmp_path_factory):
    cluster.tool("traefik")
    with ExitStack() as stack:
        yield Deployment(stack, tiny(request.param), tiny("llama-draft"), trap, tmp_path_factory.mktemp("traefik"))


def disturbed(deployment, trap, sent):
    trap.arm()
    call = stub(deployment.address).GenerateStream(sent, timeout=120)
    victim = trap.caught(*deployment.engines)
    chunks = [next(call)]
    while not chunks[-1].outputs:
        chunks.append(next(call))
    victim.process.kill()
    chunks += call
    deployment.replace(victim)
    assert cluster.moved_ids(*deployment.fronts).count(sent.request_id) == 1
    return chunks


@pytest.mark.parametrize("mode", MODES)
def test_killing_an_engine_in_mid_stream_changes_no_answer(deployment, trap, mode):
    sent = request(TOKENS, request_id=mode, **trap.at(len(PROMPT) + KILLED_AT), **MODES[mode])
    # Twice, so that the third call goes to the other preprocessor than the last test's did.
    calm, again = (list(stub(deployment.address).GenerateStream(sent)) for _ in range(2))
    chunks = disturbed(deployment, trap, sent)
    assert joined(chunks) == joined(calm) == joined(again)
    assert len(joined(chunks)[0]["token_ids"]) == TOKENS
    assert chunks[-1].usage.generated_tokens == calm[-1].usage.generated_tokens


def test_sampling_with_no_seed_goes_on_as_it_began(deployment, trap):
    sent = request(TOKENS, request_id="unseeded", do_sample=True, **trap.at(len(PROMPT) + KILLED_AT))
    assert len(joined(disturbed(deployment, trap, sent))[0]["token_ids"]) == TOKENS


def test_the_proxy_spreads_calls_over_both_preprocessors(deployment):
    before = [cluster.count(front, "tandem_requests", "OK") for front in deployment.fronts]
    for _ in range(4):
        stub(deployment.address).Generate(request(2))
    assert [cluster.count(front, "tandem_requests", "OK") - 2 for front in deployment.fronts] == before
