"""Opens audio and video files with FFmpeg, and lets it reach nothing beyond their bytes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import av
from av.container import InputContainer

from tandem.errors import FieldError

# Self-contained formats only. Playlists (HLS, DASH, concat, SDP) name files and URLs that FFmpeg would open.
_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,avi,mpegts,gif,apng"
# Encoders pad and trim a little, so lengths never agree exactly.
_SLACK_SECONDS = 0.25
# The flags of the page that opens an Ogg stream.
_FIRST_PAGE = b"\x02"


@contextmanager
def open_container(data: bytes, field: str, max_pixels: int, expected: str) -> Iterator[InputContainer]:
    """Turns FFmpeg's failures, inside the block too, into errors of `field`. `expected` lists the formats."""
    # No protocol is named "none". Opening decodes a few frames, so the pixel limit applies already.
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", **decoder_options(max_pixels)}
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, ValueError, OSError) as error:
        raise FieldError(field, f"is truncated, damaged or of another format; must be {expected}") from error
    try:
        with container:
            yield container
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FieldError(field, f"is truncated or damaged: {reason}") from error


def decoder_options(max_pixels: int) -> dict[str, str]:
    # Decoders count padded rows, so the exact limit is checked apart.
    return {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}


def declared_seconds(container: InputContainer, stream: av.stream.Stream) -> float:
    """Zero if the file does not say."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # The container's length is that of its longest stream.
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


def check_seconds(seconds: float, limit: int, field: str) -> None:
    if seconds > limit + _SLACK_SECONDS:
        raise FieldError(field, f"got {seconds:.1f} seconds or more; at most {limit} are allowed")


def check_complete(data: bytes, found: float, declared: float, field: str) -> None:
    """FFmpeg takes the end of the bytes for the end of the recording, so a cut file would lose its end silently."""
    if found < declared - _SLACK_SECONDS:
        raise FieldError(field, f"is truncated: it holds {found:.1f} of its {declared:.1f} seconds")
    if _is_cut_riff(data) or _is_cut_ogg(data):
        raise FieldError(field, f"is truncated: it ends abruptly after {found:.1f} seconds")


def _is_cut_riff(data: bytes) -> bool:
    # Programs that write to a pipe cannot know the size, and put a huge one. Some miscount the header.
    size = int.from_bytes(data[4:8], "little")
    return data.startswith(b"RIFF") and len(data) + 64 < size < 0x7F000000


def ogg_links(data: bytes) -> list[bytes]:
    """Ogg files that were joined, one by one: FFmpeg stops where their channels differ. Any other file is one link."""
    starts, was_first = [0], True
    for start, _ in _ogg_pages(data):
        is_first = data[start + 5 : start + 6] == _FIRST_PAGE
        if is_first and not was_first:
            starts.append(start)
        was_first = is_first
    return [data[start:end] for start, end in pairwise([*starts, len(data)])]


def _is_cut_ogg(data: bytes) -> bool:
    return any(end > len(data) for _, end in _ogg_pages(data))


def _ogg_pages(data: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while data.startswith(b"OggS", start):
        table = start + 27
        segments = data[table - 1] if table <= len(data) else 0
        end = table + segments + sum(data[table : table + segments])
        yield start, end
        start = end
