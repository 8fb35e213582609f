"""Lines of OpenAI's batch format."""

import json
import re
import subprocess
import sys

import pytest
from openai import DefaultHttpxClient

from tandem_cli.batch.lines import Defaults
from tandem_cli.batch.openai_lines import read_openai_line
from tandem_client.records import Record
from tests.support import sentence_models, services
from tests.support.adapters import save_adapter

CHAT = [{"role": "user", "content": "the fox"}]
SHORT = {"max_tokens": 3, "temperature": 0}
ANSWERED = {
    "many": ("/v1/completions", {"prompt": ["the", "fox"], "logprobs": 1} | SHORT),
    "scored echo": ("/v1/completions", {"prompt": "日本 the", "echo": True, "logprobs": 2} | SHORT),
    "echo of ids": ("/v1/completions", {"prompt": [5, 200, 7], "echo": True} | SHORT),
    "chat": ("/v1/chat/completions", {"messages": CHAT, "logprobs": True, "max_tokens": 3, "n": 2, "seed": 1}),
    "response": ("/v1/responses", {"input": "the fox", "max_output_tokens": 3, "temperature": 0}),
    "message": ("/v1/messages", {"messages": CHAT} | SHORT),
    "adapter": ("/v1/completions", {"model": "mine", "prompt": "the", "echo": True, "logprobs": 1} | SHORT),
}
REFUSED = {
    "by the engine": ("/v1/completions", {"prompt": "the", "top_p": 7}),
    "one of many": ("/v1/completions", {"prompt": [[5], [5] * 5000]} | SHORT),
    "unknown field": ("/v1/chat/completions", {"messages": CHAT, "colour": 1}),
    "unknown model": ("/v1/chat/completions", {"messages": CHAT, "model": "other"}),
    "in Anthropic's form": ("/v1/messages", {"messages": CHAT, "max_tokens": 3, "top_p": 7}),
}


def line(name, url, body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def without_names(value):
    """Ids and times differ between any two answers."""
    if isinstance(value, dict):
        return {name: without_names(each) for name, each in value.items() if not re.match("id$|created|.*_at$", name)}
    return list(map(without_names, value)) if isinstance(value, list) else value


def compare_with_http(job, server, answered, refused):
    requests = answered | refused
    job.write(*(line(name, *request) for name, request in requests.items()))
    job.connection = ["--target", server]
    job.run(status=3)
    base, results = re.search(r"(http://\S+)/v1", server.log())[1], job.results()
    with DefaultHttpxClient(trust_env=False) as http:
        for name, (url, body) in requests.items():
            reply, result = http.post(base + url, json=body), results[name]
            assert (reply.status_code == 200) == (name in answered), reply.text
            assert list(result) == ["id", "custom_id", "response", "error"]
            assert (result["response"]["status_code"], result["error"]) == (reply.status_code, None), name
            assert without_names(result["response"]["body"]) == without_names(reply.json()), name
    assert f"Nothing is missing: of {len(requests)} lines, {len(answered)} answered" in job.run(status=3)


def test_they_get_what_the_http_front_gives(job, tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    flags = {"eager": True, "threads": 1, "cache_tokens": 512, "no_prefix_cache": True, "chat_template": template}
    adapter = save_adapter(tiny("llama"), tmp_path / "adapter")
    with services.serve(tiny("llama"), http_port=0, adapter=f"mine={adapter}", **flags) as server:
        compare_with_http(job, server, ANSWERED, REFUSED)


@pytest.mark.slow
def test_embeddings_and_reranking(job, tmp_path_factory):
    embedder = sentence_models.save_encoder(tmp_path_factory.mktemp("embedder"), "bert")
    sentence_models.as_embedder(embedder)
    reranker = sentence_models.save_reranker(tmp_path_factory.mktemp("reranker"), "bert")
    ranking = {"model": str(reranker), "query": "the", "documents": ["a fox", "the dog"]}
    answered = {
        "floats": ("/v1/embeddings", {"input": ["the fox", "a"], "dimensions": 7}),
        "base64": ("/v1/embeddings", {"input": "the fox", "encoding_format": "base64"}),
        "ranks": ("/v1/rerank", ranking | {"return_documents": True}),
    }
    refused = {
        "no input": ("/v1/embeddings", {"input": []}),
        "too long": ("/v1/rerank", ranking | {"max_length": 10**6}),
        "another task": ("/v1/completions", {"prompt": "the"}),
    }
    with services.serve(embedder, reranker, http_port=0, eager=True, threads=1) as server:
        compare_with_http(job, server, answered, refused)


def test_faulty_lines_fail_in_their_format(job):
    body = {"model": "french", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    good = {"custom_id": "good", "method": "POST", "url": "/v1/chat/completions", "body": body}
    faults = {"method": "GET", "body": "text", "url": "/v1/nothing", "colour": 1}
    job.write(
        b'{"custom_id": "cut',
        b"null",
        good,
        good,
        good | {"custom_id": None},
        *(good | {"custom_id": name, name: value} for name, value in faults.items()),
        good | {"custom_id": "stream", "body": body | {"stream": True}},
    )
    job.run("--max-new-tokens", 9, "--seed", 4, status=3)
    results = job.results()
    answer = results.pop("good")["response"]["body"]
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("french", "A")
    assert [(each.model, each.config.max_new_tokens, each.config.seed) for each in job.requests] == [("french", 2, 4)]
    causes = {1: "not JSON", 2: "JSON object", 4: "same custom_id", 5: "custom_id"}
    causes |= {name: name for name in (*faults, "stream")}
    assert results.keys() == causes.keys()
    for name, result in results.items():
        assert "custom_id" in result
        assert causes[name] in json.dumps(result["error"] or result["response"]["body"]["error"])


def test_a_null_leaves_the_flag_in_force(job):
    body = {"messages": CHAT, "model": None, "max_tokens": None, "seed": None}
    job.write(line("a", "/v1/chat/completions", body))
    job.run("--model", "german", "--max-new-tokens", 9, "--seed", 4)
    assert [(each.model, each.config.max_new_tokens, each.config.seed) for each in job.requests] == [("german", 9, 4)]


def test_flags_for_generating_leave_embeddings_alone():
    given = Record(1, line("a", "/v1/embeddings", {"input": "a"}))
    read = read_openai_line(given, Defaults({"max_new_tokens": 3}, model="german", system="hi"))
    assert (read.problem, read.asked["body"]) == (None, {"input": "a", "model": "german"})


def test_they_resume_beside_other_lines(job):
    job.write(line("a", "/v1/chat/completions", {"messages": CHAT}), {"id": "b", "prompt": "b"})
    job.run("--concurrency", 1, "--system", "hi")
    assert job.sent == ["hi|b", "hi|the fox"]
    first, second = job.output.read_bytes().splitlines(keepends=True)
    for kept, missing in [(first + second[:20], "hi|b"), (second + first[:50], "hi|the fox")]:
        job.output.write_bytes(kept)
        job.run("--system", "hi")
        assert (job.sent, job.results().keys()) == ([missing], {"a", "b"})


def test_only_they_need_more_than_the_base_install(job):
    program = (
        "import runpy, sys; sys.modules.update(transformers=None); runpy.run_module('tandem', run_name='__main__')"
    )

    def run(*lines):
        job.write(*lines)
        command = [sys.executable, "-c", program, *job.arguments()]
        return subprocess.run(command, capture_output=True, text=True, env=services.environment(), check=False)

    assert run({"prompt": "a"}).returncode == 0
    done = run({"prompt": "a"}, line("b", "/v1/completions", {"prompt": "b"}))
    assert (done.returncode, job.texts()) == (1, {1: "A"})
    assert 'pip install "tandem-llm[preprocess]"' in done.stderr
