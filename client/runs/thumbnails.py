"""Small copies of images, for the report."""

import io
from typing import NamedTuple

from PIL import Image

from dalidet.admit.images import read_rgb
from dalidet.data.large_images import at_any_size

_LONG_SIDE = 640


class Thumbnail(NamedTuple):
    height: int  # of the upright original
    width: int
    jpeg: bytes


def make_thumbnail(image_file: bytes) -> Thumbnail:
    return thumbnail_of(at_any_size(lambda: read_rgb(image_file)))


def thumbnail_of(picture: Image.Image) -> Thumbnail:
    """Shrinks `picture` itself."""
    (width, height), file = picture.size, io.BytesIO()
    picture.thumbnail((_LONG_SIDE, _LONG_SIDE))
    picture.save(file, "JPEG", quality=80)
    return Thumbnail(height, width, file.getvalue())
