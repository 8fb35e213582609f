"""Other people's programs, unmodified and in an environment of their own, against a server on loopback."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.preprocess_service.helpers import SMOLLM
from tests.support import agents, services
from tests.support.fronts import announced

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
BIN = HERE.parents[1] / ".venv-programs" / "bin"
# No program may report to its makers or fetch anything. The server has downloaded the model by then.
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
    "no_proxy": "127.0.0.1",
}
# The first choice is the right one. The model is not expected to know them all.
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "a city by the Rhine"]),
    ("Which animal barks?", ["A dog", "A cat", "A trout"]),
    ("What is 17 times 23?", ["391", "381", "400"]),
    ("Which city has the Kölner Dom?", ["Köln", "Zürich", "東京"]),
    ("What colour is a ripe banana?", ["Yellow", "Blue", "Black and white"]),
    ("Which is the heaviest of these metals?", ["Osmium", "Gold", "Iron"]),
]
KINDS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "filter_list": [{"name": "trim", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run(folder, program, *arguments):
    assert BIN.exists(), "the programs are not installed: run `make test-slow`"
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OPENAI_"))}
    # OpenMP's threads wait for each other while another process has a core.
    environment = own | QUIET | {"HF_DATASETS_CACHE": str(folder / "datasets"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([BIN / program, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def url():
    with services.serve(SMOLLM, device="cpu", cache_tokens=8192, http_port=0) as server:
        yield announced(server, "v1")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A model of that size cannot follow a tool loop, so this one is told what to write."""
    with agents.serve_agent(agents.save_agent(tmp_path_factory.mktemp("agent"))) as server:
        yield server


def lm_eval(folder, model, arguments):
    """Gives the scores, and by task the model's answers to each question."""
    flags = services.as_flags(model=model, tasks=",".join(KINDS), device="cpu")
    flags += ["--model_args", arguments, "--include_path", "tasks", "--output_path", model, "--batch_size", "4"]
    run(folder, "lm_eval", "run", *flags, "--log_samples")
    [results] = (folder / model).rglob("results_*.json")
    answers = {}
    for task in KINDS:
        [samples] = (folder / model).rglob(f"samples_{task}_*.jsonl")
        answers[task] = [
            each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]
        ]
    return json.loads(results.read_text())["results"], answers


def test_lm_eval_scores_as_with_transformers(url, tmp_path):
    (tasks := tmp_path / "tasks").mkdir()
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    prompt = {"doc_to_text": "Question: {{question}}\nAnswer:", "num_fewshot": 2, "fewshot_split": "test"}
    for name, kind in KINDS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name} | source | prompt | kind))

    scores, answers = lm_eval(tmp_path, "local-completions", f"model={SMOLLM},base_url={url}/completions")
    expected_scores, expected = lm_eval(tmp_path, "hf", f"pretrained={SMOLLM},dtype=float32")
    assert scores == expected_scores and scores["choose"]["acc,none"] > 0
    assert answers["write"] == expected["write"] and answers["write"][0] == "Paris"
    (logprobs, greedy), (expected_logprobs, expected_greedy) = (
        zip(*each["choose"], strict=True) for each in (answers, expected)
    )
    assert len(logprobs) == 3 * len(QUESTIONS) and greedy == expected_greedy
    assert list(map(float, logprobs)) == pytest.approx(list(map(float, expected_logprobs)), abs=1e-3)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(url, tmp_path, path):
    flags = services.as_flags(
        backend=f"kind=openai_http,target={url.removesuffix('/v1')},request_format={path}",
        profile="kind=concurrent,streams=2",
        constraint="kind=max_requests,count=6",
        data="kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        output="kind=json,path=report.json",
        disable_progress=True,
    )
    run(tmp_path, "guidellm", "run", *flags)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 6


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_langchain(agent, tmp_path, api):
    printed = run(tmp_path, "python", HERE / "langchain_tools.py", agent.url, agent.model, api)
    assert json.loads(printed) == {"answers": ["Mild in Köln."] * 2, "city": "Oslo"}


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_agents_sdk(agent, tmp_path, api):
    printed = run(tmp_path, "python", HERE / "agents_loop.py", agent.url, agent.model, api)
    items = ["reasoning_item", "tool_call_item", "tool_call_output_item", "message_output_item"]
    assert json.loads(printed) == [["Mild in Köln.", *items]] * 2
