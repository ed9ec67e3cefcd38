"""Videos that begin as an image: MJPEG, and animated GIF, PNG, WebP and AVIF, which Pillow reads like their stills."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from dalidet.admit.images import upright_rgb
from dalidet.data.video.containers.structure import read_at
from dalidet.data.video.frame import Frame
from dalidet.errors import InputError

ANIMATED_ENDINGS = (".gif", ".png", ".apng", ".webp", ".avif", ".avifs")
ANIMATION_START_BYTES = 4096

# A PNG file says that it is animated before its pixels, which may lie beyond its start.
_MAY_BE_ANIMATED = re.compile(rb"GIF8|\x89PNG(.*acTL|(?!.*IDAT))|RIFF.{4}WEBPVP8X.*ANIM|.{4}ftyp.{0,64}avis", re.DOTALL)
_NEXT_JPEG = re.compile(rb"\xff\xd9[\0\xff\r\n]{0,4096}(?=\xff\xd8\xff)")
_FURTHER_PICTURES = (b"MPF\0", b"Container:Directory")  # how a photo announces its gain map, depth or other eye
_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_USUAL_MS, _LEAST_GIF_MS = 100, 20  # browsers show a frame with no duration, or a shorter one, for the first


def is_mjpeg(start: bytes) -> bool:
    """Whether a JPEG is followed by another of the same size, which is no part of a photo."""
    seam = _NEXT_JPEG.search(start) if start.startswith(b"\xff\xd8") and _jpeg_starts_in(start) > 1 else None
    if not seam or any(mark in start[: seam.start()] for mark in _FURTHER_PICTURES):
        return False
    try:
        return JpegImageFile(io.BytesIO(start)).size == JpegImageFile(io.BytesIO(start[seam.end() :])).size
    except Exception:  # Pillow's parsers raise many types on bad bytes
        return False


def _jpeg_starts_in(data: bytes) -> int:
    """It takes a tenth of the time of a search, which would be a quarter of all that a client spends on a photo."""
    values = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero(values[:-1][values[1:] == 0xD8] == 0xFF))


def may_be_animated(start: bytes) -> bool:
    return bool(_MAY_BE_ANIMATED.match(start))


def is_animated(file: IO[bytes]) -> bool:
    """One that is damaged before its second frame counts as a still."""
    if not may_be_animated(read_at(file, 0, ANIMATION_START_BYTES)):
        return False
    try:
        return bool(getattr(Image.open(file, formats=_FORMATS), "is_animated", False))
    except Exception:
        return False


def animated_frames(file: IO[bytes], name: str, every: int, start: int) -> Iterator[Frame]:
    """One pass, however often it loops. A cut or damaged file raises `InputError` after its good frames."""
    image, time_ms = Image.open(file, formats=_FORMATS), 0.0
    first = int(image.info.get("default_image", 0))  # a PNG's stand-in for readers that show no animation
    for number in itertools.count():
        try:
            if not _load(image, first + number):
                return
            rgb = np.asarray(upright_rgb(image)) if number >= start and number % every == 0 else None
        except Exception:
            where = f"after frame {number - 1}" if number else "before its first frame"
            raise InputError(f"{name} is cut short or damaged {where}") from None
        if rgb is not None:
            yield Frame(number, time_ms / 1000, rgb)
        duration_ms = image.info.get("duration") or _USUAL_MS
        time_ms += _USUAL_MS if image.format == "GIF" and duration_ms < _LEAST_GIF_MS else duration_ms


def _load(image: Image.Image, index: int) -> bool:
    """Returns False after the last frame. Only GIF does not say how many it has."""
    try:
        image.seek(index)
    except EOFError:
        if image.format != "GIF" and index < getattr(image, "n_frames", 0):
            raise
        return False
    image.load()
    return True
