import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tandem_client import Client

ROOT = Path(__file__).parents[3]
PROMPT = "The capital of France is"
# language: (what it needs, how to build, how to run)
EXAMPLES = {
    "typescript": (["npm", "node_modules/.bin/tsc"], ["npm", "run", "build"], ["node", "dist/examples/tour.js"]),
    "go": (["go", "/usr/share/gocode/src/google.golang.org/grpc"], ["./build-debian.sh"], ["build/example"]),
    "java": (
        ["javac", "protoc", "grpc_java_plugin", "/usr/share/java/grpc-netty.jar", "/usr/share/java/netty-common.jar"],
        ["./build-debian.sh"],
        ["java", "-jar", "build/tour.jar"],
    ),
}


def require(needs, folder=ROOT):
    for need in needs:
        if not ((folder / need).exists() if "/" in need else shutil.which(need)):
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"needs {need}: see scripts/install_toolchains.sh")


def run(command, folder=ROOT):
    done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_tokens(target, **options):
    with Client(target) as client:
        return [output.token_ids for output in client.generate(PROMPT, max_new_tokens=12, **options).outputs]


@pytest.mark.parametrize("language", EXAMPLES)
def test_an_example_gets_the_tokens_that_python_does(language, live):
    needs, build, start = EXAMPLES[language]
    folder = ROOT / "clients" / language
    require(needs, folder)
    run(build, folder)
    lines = run([*start, live], folder).splitlines()
    beams = python_tokens(live, num_beams=4, num_return_sequences=2)
    expected = [f"stream: {python_tokens(live)[0]}", f"beam 0: {beams[0]}", f"beam 1: {beams[1]}"]
    with Client(live) as client:
        thought = client.generate(
            "Is 91 prime? <think>", max_reasoning_tokens=8, regex="yes|no", separate_reasoning=True
        )
    assert thought.usage.reasoning_tokens > 8
    expected += [f"answer: {thought.text}, after {thought.usage.reasoning_tokens} tokens"]
    expected += ["deadline: exceeded", "cancel: after the first chunk"]
    assert [line for line in lines if line in expected] == expected
    assert any(line.startswith("invalid: config.num_beams: got -1") for line in lines)
    assert language == "java" or "field: config.num_beams" in lines


def test_the_other_calls_of_the_typescript_client(live):
    needs, build, _ = EXAMPLES["typescript"]
    folder = ROOT / "clients/typescript"
    require(needs, folder)
    run(build, folder)
    script = """
        import { TandemClient } from "tandem-client";
        const client = new TandemClient(process.argv[1]);
        const inputs = await client.preprocess({ text: process.argv[2] });
        const text = await client.detokenize({ tokenIds: inputs.decoderOnly.promptTokenIds });
        const batch = [];
        for await (const each of client.generateBatch({ requests: [{ inputs }, {}], config: { maxNewTokens: 12 } }))
          batch[each.index] = each.failure?.code ?? each.response.outputs[0].tokenIds;
        const abort = new AbortController();
        const aborted = client.generate({ inputs }, { signal: abort.signal }).catch((error) => error.code);
        abort.abort();
        console.log(JSON.stringify([text, batch, await aborted, (await client.info()).contextLength]));
        client.close();
    """
    printed = run(["node", "--input-type=module", "--eval", script, live, PROMPT], folder)
    invalid_argument, cancelled = 3, 1
    assert json.loads(printed) == [PROMPT, [*python_tokens(live), invalid_argument], cancelled, 256]

    script = """
        import { TandemClient } from "tandem-client";
        const clients = [undefined, "other"].map((model) => new TandemClient(process.argv[1], { model }));
        const calls = (client) => [
          client.vocabulary().then(({ pieces }) => pieces.length),
          client.embed({ inputs: [{ text: "a" }] }),
          client.rerank({ query: "a", documents: ["b"] }),
        ];
        const results = clients.flatMap(calls).map((call) => call.catch((error) => error.message));
        console.log(JSON.stringify(await Promise.all(results)));
        for (const client of clients) client.close();
    """
    size, embedded, reranked, *others = json.loads(run(["node", "--input-type=module", "--eval", script, live], folder))
    assert (size, "embed" in embedded, "rerank" in reranked) == (331, True, True)
    assert all(message.startswith("model: got 'other'") for message in others)


def test_the_grpcurl_lines_of_the_docs(live):
    require(["grpcurl"])
    commands = re.findall(r"^grpcurl -.*", (ROOT / "docs/languages.md").read_text(), re.MULTILINE)
    listed, health, info, stream, beam, inputs = (
        run(["sh", "-c", command.replace("127.0.0.1:50051", live)]) for command in commands
    )
    assert "tandem.v1.GenerationService" in listed
    assert json.loads(health) == {"status": "SERVING"}
    assert json.loads(info)["context_length"] == 256
    chunks = json.loads("[" + stream.replace("\n}\n{", "},{") + "]")
    streamed = [token for chunk in chunks for each in chunk.get("outputs", []) for token in each.get("token_ids", [])]
    assert [streamed] == python_tokens(live)
    assert [json.loads(beam)["outputs"][0]["token_ids"]] == python_tokens(live, num_beams=4)
    assert "user: Hello" in json.loads(inputs)["inputs"]["prompt"]


def test_preprocessing_once_and_calling_the_engine(live):
    lines = run([sys.executable, "examples/direct_engine.py", live, live.engine]).splitlines()
    assert lines[1::2] == [f"num_beams {beams}: {python_tokens(live, num_beams=beams)[0]}" for beams in (1, 4)]
