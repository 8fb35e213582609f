"""Reads an image as a viewer shows it: upright, in RGB, and on white."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tandem.errors import FieldError, first_line
from tandem.settings.preprocess import PreprocessSettings
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb

# Not all that Pillow reads: EPS, for one, is a program that it would hand to Ghostscript.
_FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF", "PPM"]
_STRIP_PIXELS = 2**20


class ImageReader:
    def __init__(self, settings: PreprocessSettings) -> None:
        self._max_pixels = settings.max_pixels
        Image.init()
        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
        self._formats = [name for name in _FORMATS if name in Image.OPEN]
        # Pillow's own guard covers what it allocates while it is still reading headers.
        Image.MAX_IMAGE_PIXELS = settings.max_pixels
        # What Pillow has to say about a bad file is for its sender, not for the log.
        logging.getLogger("PIL").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=r"PIL\.")

    def recognizes(self, media: pb.Media, field: str) -> bool:
        if media.HasField("tensor"):
            return len(media.tensor.shape) != 4
        return self._open(media.data, f"{field}.data") is not None

    def read(self, media: pb.Media, field: str) -> Image.Image:
        if media.HasField("tensor"):
            return Image.fromarray(read_pixels(media.tensor, f"{field}.tensor", self._max_pixels, frames=False))
        field = f"{field}.data"
        image = self._open(media.data, field)
        if image is None:
            raise FieldError(field, f"is not an image; must be one of {', '.join(self._formats)}")
        check_pixels(image.width, image.height, self._max_pixels, field)
        try:
            image.load()
            return _as_shown(image)
        except Exception as error:
            raise _damaged(field, error) from error

    def _open(self, data: bytes, field: str) -> Image.Image | None:
        """Reads the header alone."""
        try:
            return Image.open(io.BytesIO(data), formats=self._formats)
        except UnidentifiedImageError:
            return None
        except Image.DecompressionBombError as error:
            size = str(error).partition("(")[2].partition(")")[0]
            raise FieldError(field, f"got {size}; at most {self._max_pixels} are allowed") from error
        except Exception as error:
            raise _damaged(field, error) from error


def check_pixels(width: int, height: int, max_pixels: int, field: str) -> None:
    if width * height > max_pixels:
        raise FieldError(field, f"got {width} x {height} = {width * height} pixels; at most {max_pixels} are allowed")


def read_pixels(tensor: pb.Tensor, field: str, max_pixels: int, *, frames: bool) -> NDArray[np.uint8]:
    """Takes uint8, or floats from 0 to 1."""
    array = decode_tensor(tensor, field)
    if array.ndim != 3 + frames or array.shape[-1] != 3:
        allowed = "[count, height, width, 3]" if frames else "[height, width, 3]"
        raise FieldError(f"{field}.shape", f"got {list(array.shape)}; must be {allowed}")
    check_pixels(array.shape[-2], array.shape[-3], max_pixels, f"{field}.shape")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f":
        raise FieldError(f"{field}.dtype", f"got {pb.DataType.Name(tensor.dtype)}; must be UINT8, or floats")
    if array.min() < 0 or array.max() > 1:
        raise FieldError(f"{field}.data", f"got values from {array.min()} to {array.max()}; floats must be 0 to 1")
    return _to_bytes(array, 1)


def _damaged(field: str, error: Exception) -> FieldError:
    return FieldError(field, f"the image is truncated or damaged: {first_line(error)}")


def _as_shown(image: Image.Image) -> Image.Image:
    # Viewers show a picture whose metadata is damaged.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    convert = _conversion(image)
    shown = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        strip = convert(strip)
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        shown.paste(strip.convert("RGB"), (0, top))
    return shown


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each step of a conversion makes a copy, so a large picture goes through them in parts."""
    lines = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, lines):
        yield top, image.crop((0, top, image.width, min(top + lines, image.height)))


def _conversion(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """What must be done to its strips, before Pillow's own conversion is right."""
    if image.mode.startswith(("I", "F")):
        # 32-bit and float files do not say what white is: take the narrowest usual scale that holds them.
        scales = (65535,) if image.mode.startswith("I;16") or image.format == "PPM" else (1, 255, 65535)
        peak = max(float(np.nan_to_num(np.asarray(strip)).max()) for _, strip in _strips(image))
        return partial(_deep_grey, white=next((scale for scale in scales if peak <= scale), peak))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        # Without its profile, print ink converts to far brighter colours.
        with suppress(ImageCms.PyCMSError, OSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
    return lambda strip: strip


def _deep_grey(image: Image.Image, white: float) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image))
    grey = _to_bytes(values, white)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_bytes(values: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled: NDArray[np.uint8] = np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
    return scaled
