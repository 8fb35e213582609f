"""The commands that call a server. They import the client late, so that the service commands never load it."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import grpc
from typer import Argument, Option

from tandem.text_files import decode_text
from tandem.values import is_array
from tandem_cli.call_flags import Connection, Decoding
from tandem_cli.terminal import fail, printable

if TYPE_CHECKING:
    from tandem_client import Client, Media, Result

Json = Annotated[bool, Option("--json", help="Print one JSON object.", envvar="TANDEM_JSON")]
# Not TANDEM_MODEL, which may be exported for a server other than the one that is called.
Model = Annotated[
    str | None, Option(help="Which of the server's models. Default: its first.", envvar="TANDEM_CALL_MODEL")
]
System = Annotated[str | None, Option(help="A system message.")]


def generate(
    prompt: Annotated[
        str | None, Argument(help="The text to continue; - reads standard input.", metavar="PROMPT")
    ] = None,
    *,
    connection: Connection,
    decoding: Decoding,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: System = None,
    image: Annotated[list[Path] | None, Option(help="An image file. May be repeated.")] = None,
    audio: Annotated[Path | None, Option(help="An audio file, for a speech model.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video file. May be repeated.")] = None,
    as_json: Json = False,
    model: Model = None,
) -> None:
    """Stream the answer to one prompt."""
    from tandem_client import Audio, Image, Video

    with _client(connection, model) as client:
        text = _read_standard_input() if prompt == "-" else prompt
        options = decoding.as_keywords()
        pictures: list[Media] = [*map(Image, image or []), *map(Video, video or [])]
        has_placeholders = "<image>" in (text or "") or "<video>" in (text or "")
        source: Any = text
        if audio:
            options["audio"] = Audio(audio)
        if chat or system is not None or (pictures and not has_placeholders):
            if text is None and not pictures:
                raise ValueError("A chat needs a PROMPT")
            content = [*pictures, *([text] if text else [])] if pictures else text
            source = [*_opening(system), {"role": "user", "content": content}]
        elif pictures:
            options |= {"images": pictures[: len(image or [])], "videos": pictures[len(image or []) :]}
        if as_json:
            _print_json(client.generate(source, **options))
        else:
            _print_answer(client, source, options)


def chat(connection: Connection, decoding: Decoding, system: System = None, model: Model = None) -> None:
    """Hold a conversation, a line a message. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from tandem_client import TandemError

    with _client(connection, model) as client:
        context = client.info().context_length
        options = decoding.as_keywords()
        # Old turns give way, so that there is always room to answer.
        options.setdefault("truncate_to", context - min(decoding.max_new_tokens or context // 4, context // 2))
        messages = _opening(system)
        for line in _lines():
            question = {"role": "user", "content": line}
            try:
                answer = _print_answer(client, [*messages, question], options)
            except KeyboardInterrupt:
                print()
                continue
            except TandemError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"Error: {printable(error.message)}", file=sys.stderr)
                continue
            messages += [question, {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}]


def info(connection: Connection, as_json: Json = False, model: Model = None) -> None:
    """Show a server's model, its defaults and how it computes."""
    with _client(connection, model) as client:
        described = client.info()
    if as_json:
        _print_json(described)
        return
    for name, value in asdict(described).items():
        if isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        _write(f"{name:<20}{(', '.join(value) or '-') if isinstance(value, list) else value}\n")


@contextmanager
def _client(connection: Connection, model: str | None = None) -> Iterator["Client"]:
    from tandem_client import Client, TandemError

    try:
        with Client(connection.target, timeout=connection.timeout, model=model, **connection.security) as client:
            yield client
    except TandemError as error:
        if error.code == grpc.StatusCode.UNAVAILABLE:
            fail(f"No server is ready at {connection.target} (`tandem serve MODEL` starts one): {error.message}")
        fail(str(error))
    except BrokenPipeError:
        raise
    except (OSError, TypeError, ValueError) as error:
        fail(str(error))


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _decode_input(data: bytes) -> str:
    try:
        return decode_text(data)
    except ValueError as error:
        raise ValueError(f"Standard input {error}; save it as UTF-8") from error


def _read_standard_input() -> str:
    # The line break that ends a file is no part of its prompt.
    return _decode_input(sys.stdin.buffer.read()).removesuffix("\n")


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (text for line in sys.stdin.buffer if (text := _decode_input(line).strip()))
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing and history)
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            print()
            return


def _print_answer(client: "Client", prompt: Any, options: dict[str, Any]) -> "Result":
    """Streams the first output, and prints any others after it."""
    timed = bool(options.get("return_timestamps"))
    with client.stream(prompt, **options) as stream:
        is_thinking = False
        for chunk in stream:
            _write(chunk.reasoning, sys.stderr)
            is_thinking = is_thinking or bool(chunk.reasoning)
            if is_thinking and (chunk.text or chunk.finish_reason):
                _write("\n", sys.stderr)
                is_thinking = False
            lines = (f"[{s.start_seconds:.2f} - {s.end_seconds:.2f}] {s.text.strip()}\n" for s in chunk.segments)
            _write("".join(lines) if timed else chunk.text)
        result = stream.result()
    _write("" if timed else "\n")
    for output in result.outputs[1:]:
        _write(f"--- {output.index}\n{output.text}\n")
    return result


def _write(text: str, file: TextIO | None = None) -> None:
    # A model can be led to write escape codes. A pipe gets its exact text.
    file = file or sys.stdout
    print(printable(text) if file.isatty() else text, end="", file=file, flush=True)


def _print_json(record: Any) -> None:
    print(json.dumps(_jsonable(asdict(record))))


def _jsonable(value: Any) -> Any:
    value = value.tolist() if is_array(value) else value
    if isinstance(value, dict):
        return {key: _jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # JSON has no infinity, which is the logprob of a forbidden token.
    return None if isinstance(value, float) and not math.isfinite(value) else value
