"""What `make run` does: starts both services, streams one answer, and stops them."""

import subprocess
import sys

from tandem_client import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in two sentences why the sky is blue."


def main() -> int:
    model = sys.argv[1] if len(sys.argv) > 1 else MODEL
    print(f"Starting {model}. The first start downloads it and compiles kernels.", flush=True)
    command = [sys.executable, "-m", "tandem", "serve", model, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            ready = next((line for line in server.stdout if " is serving " in line), None)
            if ready is None:
                # The server has printed its reason.
                return server.wait() or 1
            stream_answer(ready.split()[-1])
        finally:
            server.terminate()
    print(f"\nTo keep a server running:   .venv/bin/tandem serve {model}")
    print("Then, in another terminal:  .venv/bin/tandem chat")
    return 0


def stream_answer(address: str) -> None:
    print(f"\n> {QUESTION}", flush=True)
    with Client(address) as client:
        stream = client.stream([{"role": "user", "content": QUESTION}], max_new_tokens=120)
        for chunk in stream:
            print(chunk.text, end="", flush=True)
        result = stream.result()
    seconds = result.timings.prefill_seconds + result.timings.decode_seconds
    print(f"\n\n{result.usage.generated_tokens} tokens in {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
