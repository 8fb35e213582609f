"""Where the preprocessing service finds its engines, and what it accepts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Option

from tandem.settings.checkpoint import CheckpointSettings
from tandem.settings.formats import ReasoningFormat, ToolCallFormat


@dataclass(frozen=True)
class PreprocessSettings(CheckpointSettings):
    engine: Annotated[
        list[str] | None,
        Option(
            help="An engine's HOST:PORT, or a name for several; with several models, MODEL=HOST:PORT. "
            "May be repeated. Generating needs one."
        ),
    ] = None
    engine_api_key: Annotated[str | None, Option(help="The key to present to engines.")] = field(
        default=None, repr=False
    )
    engine_api_key_file: Annotated[Path | None, Option(help="A file that holds that key.")] = None
    engine_tls: Annotated[
        bool, Option("--engine-tls", help="Reach engines over TLS. The other --engine-tls flags imply it.")
    ] = False
    engine_tls_ca: Annotated[
        Path | None, Option(help="The authorities that sign engines' certificates. Default: the public ones.")
    ] = None
    engine_tls_cert: Annotated[Path | None, Option(help="The certificate to present to engines.")] = None
    engine_tls_key: Annotated[Path | None, Option(help="The private key of --engine-tls-cert.")] = None
    engine_tls_name: Annotated[
        str | None, Option(help="The name in engines' certificates. Default: the host of --engine.")
    ] = None
    resolve_seconds: Annotated[float, Option(help="How often engines' names are looked up.", min=0.1)] = 5
    engine_timeout_seconds: Annotated[
        float, Option(help="An engine that is silent for this long counts as lost.", min=0.5)
    ] = 8
    max_moves: Annotated[int, Option(help="How often a request may move from a lost engine.", min=0)] = 2
    max_requests: Annotated[int, Option(help="The most requests in progress in the preprocessor.", min=1)] = 2048
    batch_concurrency: Annotated[int, Option(help="The most requests of one batch that run at once.", min=1)] = 512
    http_port: Annotated[
        int | None, Option(help="Also serve the HTTP API on this port; 0 picks a free one.", min=0, max=65535)
    ] = None
    preprocessors: Annotated[
        int, Option(help="How many preprocessors share the ports, each with a part of the connections.", min=1, max=256)
    ] = 1
    served_name: Annotated[
        list[str] | None,
        Option(help="A name to list and answer to; with several models, NAME=MODEL. May be repeated."),
    ] = None
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use in place of the model's template.")] = None
    tool_call_format: Annotated[
        ToolCallFormat, Option(help="How the model writes tool calls. auto: as its chat template shows.")
    ] = ToolCallFormat.AUTO
    reasoning_format: Annotated[
        ReasoningFormat, Option(help="How the model marks its thought. auto: as its chat template shows.")
    ] = ReasoningFormat.AUTO
    max_batch_size: Annotated[int, Option(help="The most requests in one GenerateBatch call.", min=1)] = 4096
    max_prompt_length: Annotated[
        int, Option(help="The most characters or token ids in a prompt, before truncation.", min=1)
    ] = 8_000_000
    max_media_items: Annotated[int, Option(help="The most images, clips and videos in a prompt.", min=0)] = 32
    max_pixels: Annotated[int, Option(help="The most pixels in an image or a video frame.", min=1)] = 64_000_000
    max_audio_seconds: Annotated[int, Option(help="The longest audio clip.", min=1)] = 3600
    max_video_seconds: Annotated[int, Option(help="The longest video.", min=1)] = 600
    max_video_frames: Annotated[int, Option(help="The most frames of a video that the model is shown.", min=1)] = 64
    max_video_pixels: Annotated[
        int, Option(help="The most pixels in all the frames of a video file, which bounds its decoding.", min=1)
    ] = 20_000_000_000
    media_cache_megabytes: Annotated[int, Option(help="Memory for processed media; 0 keeps none.", min=0)] = 256
    cors_origin: Annotated[
        list[str] | None,
        Option(
            help="A web origin whose pages may call the HTTP API, as in https://chat.example, or *. May be repeated."
        ),
    ] = None
