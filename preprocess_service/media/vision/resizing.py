"""Has transformers' image processors resize the decoded picture itself. They would first make three copies of it."""

from typing import Any

import numpy as np
from PIL import Image


class _StandIn(np.ndarray[Any, Any]):
    """Has a picture's shape, and takes no memory."""

    picture: Image.Image


def without_copies(kind: type) -> type:
    """For a processor whose first use of the pixels is `resize`, to a height and a width."""
    from transformers.image_processing_backends import PilBackend

    class ResizesPictures(PilBackend):
        do_resize: bool

        def process_image(self, image: Any, *arguments: Any, **options: Any) -> Any:
            if not isinstance(image, Image.Image) or image.mode != "RGB" or not self.do_resize:
                return super().process_image(image, *arguments, **options)
            stand_in = np.broadcast_to(np.uint8(0), (3, image.height, image.width)).view(_StandIn)
            stand_in.picture = image
            return stand_in

        def resize(self, image: Any, size: Any, resample: Any = None, *arguments: Any, **options: Any) -> Any:
            if not isinstance(image, _StandIn):
                return super().resize(image, size, resample, *arguments, **options)
            resample = Image.Resampling.BILINEAR if resample is None else resample
            return np.array(image.picture.resize((size.width, size.height), resample)).transpose(2, 0, 1)

    return type(kind.__name__, (kind, ResizesPictures), {"__module__": kind.__module__})
