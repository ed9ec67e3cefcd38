"""Decodes a large picture straight to the size that the pipeline would give it, holding no second full copy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .images import orientation_of, to_rgb

_STRIP_PIXELS = 2**22
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_REDUCING_GAP = 64  # bounds the filter's table for a sliver of a picture; no photo is reduced that far


def shrunk(image: Image.Image, settings: Mapping[str, Any]) -> tuple[Image.Image, tuple[int, int]]:
    """The upright RGB picture at its size on the canvas, and its own upright height and width."""
    image.load()  # a TIFF turns itself here
    orientation = orientation_of(image)
    order = -1 if orientation >= 5 else 1
    height, width = (image.height, image.width)[::order]
    new_height, new_width = resized_size((height, width), settings)[::order]
    if settings["antialias"]:
        small = _filtered(image, new_height, new_width, _FILTERS[settings["interpolation"]])
    else:
        small = _sampled(image, new_height, new_width)
    small.info.clear()
    small.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(small), (height, width)


def resized_size(size_hw: tuple[int, int], settings: Mapping[str, Any]) -> tuple[int, ...]:
    """As `place` in pipelines/dali/geometry.py has it, which a test checks."""
    if rule := settings["edges"]:
        short, long = sorted(size_hw)
        exact = (
            rule["longest"] * short / long if long / short * rule["shortest"] > rule["longest"] else rule["shortest"]
        )
        sides = {long: long if round(exact) == short else math.floor(exact * long / short), short: round(exact)}
        resized_hw = tuple(max(1, sides[side] // rule["multiple"]) * rule["multiple"] for side in size_hw)
        return tuple(map(min, resized_hw, settings["canvas_hw"] or resized_hw))
    if settings["resize"] == "stretch":
        return tuple(settings["canvas_hw"])
    ratio = min(room / side for room, side in zip(settings["fit_hw"] or settings["canvas_hw"], size_hw, strict=True))
    whole = math.floor if settings["rounding"] == "down" else round
    return tuple(max(1, whole(side * ratio)) for side in size_hw)


def _filtered(image: Image.Image, height: int, width: int, kind: Image.Resampling) -> Image.Image:
    """Pillow's resize, whose first pass works on each line alone and so can be done in strips."""
    narrow, step = Image.new("RGB", (min(width, image.width), image.height)), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        strip = _lines(image, top, top + step)
        narrow.paste(strip.resize((narrow.width, strip.height), kind, reducing_gap=_REDUCING_GAP), (0, top))
    return narrow.resize((width, height), kind, reducing_gap=_REDUCING_GAP)


def _sampled(image: Image.Image, height: int, width: int) -> Image.Image:
    """OpenCV's INTER_LINEAR, which reads two lines for each that it writes."""
    downs, acrosses = (
        ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        for new, old in ((height, image.height), (width, image.width))
    )
    left, share = acrosses.astype(int), (acrosses % 1)[:, None]
    right = np.minimum(left + 1, image.width - 1)
    pixels = np.empty((height, width, 3), np.uint8)
    for line, down in zip(pixels, downs, strict=True):
        pair = np.asarray(_lines(image, int(down), int(down) + 2))
        blend = pair[:, left] * (1 - share) + pair[:, right] * share
        line[:] = (blend[0] * (1 - down % 1) + blend[-1] * (down % 1)).round()
    return Image.fromarray(pixels)


def _lines(image: Image.Image, top: int, bottom: int) -> Image.Image:
    return to_rgb(image.crop((0, top, image.width, min(bottom, image.height))), image.format)
