"""Makes image, audio and video files."""

import io
import struct
import zlib

import av
import numpy as np
import pillow_heif
from PIL import Image


def picture(width=96, height=64, seed=0):
    """Smooth colours, which survive lossy formats, and which no turn or flip leaves alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def image_file(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def heic_file(image, orientation=1):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = orientation
    return image_file(image, "HEIF", quality=95, exif=exif.tobytes())


def png_claiming(width, height):
    data = bytearray(image_file(Image.new("1", (8, 8))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def tones(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1250 * time)).astype(np.float32)


def audio_file(channels, rate, container="wav", codec="pcm_s16le", **options):
    channels = np.atleast_2d(channels).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def video_file(count, rate, container="mp4", codec="mpeg4", size=(64, 48), picture=None):
    """Unless `picture` is given, frame n is grey of level 4 n, modulo 256."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, width=size[0], height=size[1], pix_fmt="yuv420p")
        for number in range(count):
            output.mux(
                stream.encode(av.VideoFrame.from_image(picture or Image.new("RGB", size, (4 * number % 256,) * 3)))
            )
        output.mux(stream.encode(None))
    return file.getvalue()
