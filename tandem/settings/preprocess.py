"""Where the preprocessing service finds its engine, and what it accepts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class PreprocessSettings:
    engine: Annotated[
        str | None, Option(help="The engine's HOST:PORT. Without one, only Preprocess and Detokenize work.")
    ] = None
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use in place of the model's template.")] = None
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
