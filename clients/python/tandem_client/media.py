"""Images, audio and video. Files are read here: a server is only ever sent their bytes."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2 as pb
from tandem.values import is_array, to_int, to_numpy, to_str, wrong_type

_ORIENTATION = 0x0112
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class Media:
    """A file whose kind the server detects: a path, bytes, a binary file object or a data: URL.

    `uuid` names the item in the server's cache, so that its source need not travel again, or be given again.
    """

    modality: ClassVar["pb.Modality"] = pb.MODALITY_UNSPECIFIED
    _allowed: ClassVar[str] = "a path, bytes or a binary file"

    def __init__(self, source: Any = None, *, uuid: str | None = None) -> None:
        if source is None and uuid is None:
            raise ValueError(f"{type(self).__name__} needs a source or a uuid")
        self.message = pb.Media(modality=self.modality, uuid=None if uuid is None else to_str(uuid, "uuid"))
        if isinstance(source, str | os.PathLike):
            self.message.data = _read(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            self.message.data = bytes(source)
        elif isinstance(source, io.IOBase) and not isinstance(source, io.TextIOBase):
            self.message.data = source.read()
        elif source is not None:
            self._take_decoded(source)

    def _take_decoded(self, source: Any) -> None:
        raise wrong_type(f"The source of {type(self).__name__}", source, self._allowed)


class Image(Media):
    """Also a PIL image, or an array of uint8 or of floats from 0 to 1, with its channels first or last."""

    modality = pb.MODALITY_IMAGE
    _allowed = "a path, bytes, a PIL image or an array"

    def _take_decoded(self, source: Any) -> None:
        if _is_pil(source):
            self.message.data = _as_file(source)
        elif is_array(source):
            self.message.tensor.CopyFrom(encode_tensor(_pixels(source)))
        else:
            super()._take_decoded(source)


class Video(Media):
    """Also frames that are sampled already: a list of images, or one array of them."""

    modality = pb.MODALITY_VIDEO
    _allowed = "a path, bytes, an array of frames or a list of frames"

    def _take_decoded(self, source: Any) -> None:
        if is_array(source) and len(source.shape) != 4:
            raise ValueError(f"Frames must have the shape [count, height, width, 3]; got {list(source.shape)}")
        if not is_array(source) and not isinstance(source, list | tuple):
            super()._take_decoded(source)
        frames = [_pixels(frame.convert("RGBA") if _is_pil(frame) else frame) for frame in source]
        shapes = {frame.shape for frame in frames}
        if len(shapes) != 1:
            raise ValueError(f"A video needs at least one frame, and all of one size; got the sizes {sorted(shapes)}")
        self.message.tensor.CopyFrom(encode_tensor(np.stack(frames)))


class Audio(Media):
    """Also samples with their rate: an array and `sample_rate`, (array, rate), or {"array": …, "sampling_rate": …}."""

    modality = pb.MODALITY_AUDIO
    _allowed = "a path, bytes, or an array with its sample rate"

    def __init__(self, source: Any = None, sample_rate: int | None = None, *, uuid: str | None = None) -> None:
        if sample_rate is None and is_samples_and_rate(source):
            source, sample_rate = source
        elif sample_rate is None and isinstance(source, dict) and source.keys() >= {"array", "sampling_rate"}:
            source, sample_rate = source["array"], source["sampling_rate"]
        super().__init__(source, uuid=uuid)
        if self.message.HasField("tensor") != (sample_rate is not None):
            raise ValueError("An array of samples needs its rate, as in Audio(samples, 16000), and a file takes none")
        if sample_rate is not None:
            self.message.sample_rate = to_int(sample_rate, "sample_rate", range(1, 2**31))

    def _take_decoded(self, source: Any) -> None:
        if not is_array(source) and not isinstance(source, list):
            super()._take_decoded(source)
        samples = to_numpy(source)
        if samples.dtype == np.uint8:
            samples = (samples.astype(np.float32) - 128) / 128
        elif samples.dtype in (np.int16, np.int32):
            samples = samples / -float(np.iinfo(samples.dtype).min)
        elif samples.dtype.kind != "f":
            raise TypeError(f"Samples must be floats, uint8, int16 or int32; got {samples.dtype}")
        if samples.ndim == 2 and 0 < min(samples.shape) <= 8:
            # Libraries disagree on which axis is the channels'; it is the shorter.
            samples = samples.mean(axis=int(np.argmin(samples.shape)))
        if samples.ndim != 1 or samples.size == 0:
            raise ValueError(f"Samples must have the shape [count], or up to 8 channels; got {list(samples.shape)}")
        self.message.tensor.CopyFrom(encode_tensor(samples.astype(np.float32)))


def is_samples_and_rate(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], int | np.integer)


def media_list(kind: type[Media], value: Any, uuids: Any = None) -> list[Media]:
    """`value` is one item or a list of them, and `uuids` their names in the same form."""
    sources = _as_list(kind, value)
    names = [None] * len(sources) if uuids is None else list(uuids) if isinstance(uuids, list | tuple) else [uuids]
    if value is None:
        sources = [None] * len(names)
    if len(names) != len(sources):
        raise ValueError(f"Got {len(names)} uuids for {len(sources)} items; give one each, or None")
    if any(isinstance(source, Media) and name is not None for source, name in zip(sources, names, strict=True)):
        raise ValueError(f"Give the uuid of a {kind.__name__} object to its constructor")
    return [
        source if isinstance(source, Media) else kind(source, uuid=name)
        for source, name in zip(sources, names, strict=True)
    ]


def _as_list(kind: type[Media], value: Any) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or is_samples_and_rate(value):
        return [value]
    # A list of frames is one video.
    if kind is Video and value and (_is_pil(value[0]) or (is_array(value[0]) and len(value[0].shape) < 4)):
        return [value]
    return list(value)


def _is_pil(value: object) -> bool:
    return hasattr(value, "getbands") and hasattr(value, "save")


def _as_file(image: Any) -> bytes:
    """As a file, it keeps its orientation, transparency and depth for the server to deal with."""
    # Loading a TIFF turns it upright, so its orientation must be read afterwards.
    image.load()
    file, exif = io.BytesIO(), image.getexif()
    turn = type(exif)()
    turn[_ORIENTATION] = exif.get(_ORIENTATION, 1)
    if image.mode not in _PNG_MODES and image.mode.startswith(("I", "F", "CMYK")):
        image.save(file, "TIFF", exif=turn.tobytes(), compression="raw")
    else:
        savable = image if image.mode in _PNG_MODES else image.convert("RGBA")
        savable.save(file, "PNG", exif=turn.tobytes(), compress_level=1)
    return file.getvalue()


def _read(source: str | os.PathLike[str]) -> bytes:
    if isinstance(source, str) and (header := re.match(r"data:[^,]*;base64,", source)):
        return base64.b64decode(source[header.end() :])
    if isinstance(source, str) and re.match(r"\w+://", source):
        raise ValueError(f"Tandem fetches no URL; download {source[:200]} and pass its bytes")
    return Path(source).expanduser().read_bytes()


def _pixels(source: Any) -> NDArray[np.uint8]:
    array = to_numpy(source)
    shape = list(array.shape)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.size == 0:
        raise ValueError(f"An image must have the shape [height, width] or 1, 3 or 4 channels; got {shape}")
    if array.dtype != np.uint8:
        white = {"f": 1, "b": 1, "i": 255, "u": 65535 if array.dtype == np.uint16 else 255}.get(array.dtype.kind)
        if white is None:
            raise TypeError(f"Pixels must be numbers; got {array.dtype}")
        if not 0 <= array.min() <= array.max() <= white:
            raise ValueError(f"Pixels of {array.dtype} must be 0 to {white}; got {array.min()} to {array.max()}")
        array = np.rint(array.astype(np.float32) * (255 / white))
    if array.shape[2] == 4:
        opacity = array[..., 3:] / np.float32(255)
        array = np.rint(array[..., :3] * opacity + 255 * (1 - opacity))
    return np.broadcast_to(array, (*array.shape[:2], 3)).astype(np.uint8)
