"""The flags of the commands that call a server."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tandem.transport import DEFAULT_PORT


@dataclass(frozen=True)
class Connection:
    target: Annotated[str, Option(help="The server's HOST:PORT.")] = f"127.0.0.1:{DEFAULT_PORT}"
    timeout: Annotated[float | None, Option(help="Seconds to allow each call.")] = None
    api_key: Annotated[str | None, Option(help="The key to present. Prefer the variable: `ps` shows flags.")] = field(
        default=None, repr=False
    )
    api_key_file: Annotated[Path | None, Option(help="A file that holds the key.")] = None
    tls: Annotated[bool, Option("--tls", help="Connect over TLS. The other --tls flags imply it.")] = False
    tls_ca: Annotated[
        Path | None, Option(help="The authorities that sign the server's certificate. Default: the public ones.")
    ] = None
    tls_cert: Annotated[Path | None, Option(help="The certificate to present, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, Option(help="The private key of --tls-cert.")] = None

    @property
    def security(self) -> dict[str, Any]:
        """The client's keywords for keys and TLS."""
        names = ("api_key", "api_key_file", "tls", "tls_ca", "tls_cert", "tls_key")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: Annotated[int | None, Option(help="Default: to an end token or a full context.")] = None
    do_sample: Annotated[bool | None, Option(help="Sample instead of taking the likeliest token.")] = None
    temperature: Annotated[float | None, Option(help="For --do-sample; 0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="For --do-sample: keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option(help="For --do-sample: keep this much of the probability.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    num_beams: Annotated[int | None, Option(help="More than 1 runs a beam search.")] = None
    num_return_sequences: Annotated[int | None, Option(help="How many outputs to return.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages repeating tokens.")] = None
    source_language: Annotated[str | None, Option(help="For mBART, M2M100 and NLLB: the prompt's code.")] = None
    target_language: Annotated[str | None, Option(help="For mBART, M2M100 and NLLB: the answer's code.")] = None
    reasoning_effort: Annotated[str | None, Option(help="For a chat: none, or such as low or high.")] = None
    max_reasoning_tokens: Annotated[int | None, Option(help="Close the model's thought after this many.")] = None
    separate_reasoning: Annotated[
        bool | None, Option("--separate-reasoning", help="Keep the model's thought apart from its answer.")
    ] = None
    stop: Annotated[list[str] | None, Option(help="A string that ends the output. May be repeated.")] = None
    option: Annotated[
        list[str] | None,
        Option(
            help="Any other option of the Python client; VALUE is JSON or text. May be repeated.", metavar="NAME=VALUE"
        ),
    ] = None

    def as_keywords(self) -> dict[str, Any]:
        keywords = asdict(self)
        keywords["stop_strings"] = keywords.pop("stop") or None
        for option in keywords.pop("option") or []:
            name, equals, value = option.partition("=")
            if not equals:
                raise ValueError(f"--option must be NAME=VALUE; got {option!r}")
            name = name.replace("-", "_")
            keywords[name] = value if name in _TEXT_OPTIONS else _parse(value)
        return keywords


# Their values stay text even when they read as JSON, like the regex [1] or the salt 7.
_TEXT_OPTIONS = ("regex", "grammar", "gbnf", "negative_prompt", "decoder_prompt", "cache_salt", "request_id")


def _parse(value: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return value
