"""The size of the picture that the server sees in a file, without decoding it."""

import sys

from dalidet.admit.formats.jpeg import admit_plain_jpeg
from dalidet.admit.images import opened, orientation_of
from dalidet.data.large_images import at_any_size

_PNG_TURNS = (b"eXIf", b"Raw profile type exif", b"tiff:Orientation")


def plain_jpeg_size(file: bytes) -> tuple[int, int] | None:
    """In microseconds, for the usual file."""
    plain = admit_plain_jpeg(file, sys.maxsize)
    return plain and plain[1]


def upright_size(file: bytes) -> tuple[int, int]:
    """Height and width. Raises `Refusal` for a file that is no picture."""
    return plain_jpeg_size(file) or at_any_size(lambda: _by_pillow(file))


def _by_pillow(file: bytes) -> tuple[int, int]:
    with opened(file, sys.maxsize) as image:
        # Pillow gives a TIFF's size upright, and decodes a PNG in search of its EXIF.
        is_upright = image.format == "TIFF" or (image.format == "PNG" and not any(one in file for one in _PNG_TURNS))
        return image.size[::-1] if is_upright or orientation_of(image) < 5 else image.size
