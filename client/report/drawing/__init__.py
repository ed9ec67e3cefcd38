"""Draws detections on their photo."""

import colorsys
from collections.abc import Sequence
from itertools import chain, compress, repeat
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dalidet.admit.images import read_rgb
from dalidet.boxes import box_area
from dalidet.builds.card import Skeleton
from dalidet.data.large_images import at_any_size
from dalidet.detections import Detection, Detections
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Sketch

_QUALITY = 92
_TOLERANCE_PX = 0.8
_TINT = 80  # of 255
_CROWD = 10  # small shapes
_CAPTION_AREA = 1000  # in squares of a line's width: a shape is small under about two captions


def save_drawn(
    image_file: bytes, detections: Detections, target: Path | IO[bytes], skeleton: Skeleton | None = None
) -> None:
    picture = at_any_size(lambda: draw(image_file, detections, skeleton))
    picture.save(target, "JPEG", quality=_QUALITY)  # Pillow removes a file that it cannot finish


def draw(image_file: bytes, detections: Detections, skeleton: Skeleton | None = None) -> Image.Image:
    return draw_on(read_rgb(image_file), detections, skeleton)


def draw_on(picture: Image.Image, detections: Detections, skeleton: Skeleton | None = None) -> Image.Image:
    """Changes `picture`, and returns it."""
    pen = ImageDraw.Draw(picture)
    # By the picture, unless its objects are so small that such captions would bury them.
    sides = (detections.boxes_xyxy[:, 2:] - detections.boxes_xyxy[:, :2]).max(axis=1)
    unit = max(2, round(min(max(picture.size) / 320, float(np.median(sides)) / 40 if len(sides) else 0)))
    font = ImageFont.load_default(7 * unit)
    drawn = draw_shapes(picture, detections, list(map(colour_of, detections.class_ids.tolist())), unit, skeleton)
    is_captioned = _captioned(detections, unit)[::-1]
    for one, sketch in compress(drawn, is_captioned):  # over every shape, the best on top
        caption = f"{one_line(one.class_name)} {one.score:.2f}"
        width, height = pen.textlength(caption, font) + 2 * unit, 9 * unit
        x, y = _anchor(one, sketch, width)
        left, top = max(0, min(x, picture.width - width)), max(0, y - height)
        pen.rectangle((left, top, left + width, top + height), fill=colour_of(one.class_id))
        pen.text((left + unit, top), caption, fill="black", font=font)
    return picture


def draw_shapes(
    picture: Image.Image,
    detections: Detections,
    colours: Sequence[tuple[int, ...]],
    unit: int,
    skeleton: Skeleton | None,
) -> list[tuple[Detection, Sketch]]:
    """Draws the boxes or shapes, `unit` pixels wide and without captions. Returns them as drawn: the best last."""
    pen, best_last = ImageDraw.Draw(picture), detections[::-1]
    each = chain(best_last.shapes.sketches(skeleton, _TOLERANCE_PX), repeat(Sketch()))
    sketches = [_tint(picture, sketch, colour) for colour, sketch in zip(colours[::-1], each, strict=False)]
    drawn = list(zip(best_last, sketches, strict=True))
    for (one, sketch), colour in zip(drawn, colours[::-1], strict=True):
        _stroke(pen, one, sketch, colour, unit)
    return drawn


def _tint(picture: Image.Image, sketch: Sketch, colour: tuple[int, ...]) -> Sketch:
    """Returns the sketch without its pixels, so that only one mask's are held at a time."""
    if (patch := sketch.tinted) and patch.pixels.size:
        picture.paste(colour, (patch.left, patch.top), Image.fromarray(patch.pixels * np.uint8(_TINT)))
    return sketch._replace(tinted=None)


def _stroke(pen: ImageDraw.ImageDraw, one: Detection, sketch: Sketch, colour: tuple[int, ...], unit: int) -> None:
    is_pose = bool(sketch.dots or sketch.white_dots)
    side = float((one.box_xyxy[2:] - one.box_xyxy[:2]).max())
    if not sketch.rings:
        pen.rectangle(one.box_xyxy.tolist(), outline=colour, width=unit // 2 if is_pose else unit)
    for line in (*(np.vstack([ring, ring[:2]]) for ring in sketch.rings), *sketch.lines):
        pen.line(line.ravel().tolist(), colour, min(unit, 1 + int(side / 60)) if is_pose else unit, "curve")
    radius = min(1 + side / 100, 1.75 * unit)
    for dots, fill in ((sketch.dots, colour), (sketch.white_dots, (255, 255, 255))):
        for x, y in dots:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, "black" if radius > 2 else None)


def _captioned(detections: Detections, unit: int) -> NDArray[np.bool_]:
    """All, but of a crowd of small shapes of one class only the best, since their captions would hide them."""
    is_captioned = np.ones(len(detections), bool)
    is_small = box_area(detections.boxes_xyxy) < _CAPTION_AREA * unit**2
    for class_id in set(detections.class_ids.tolist()) if detections.shapes.name != NO_SHAPES.name else ():
        small = np.flatnonzero(is_small & (detections.class_ids == class_id))
        is_captioned[small[1:]] = len(small) <= _CROWD
    return is_captioned


def _anchor(one: Detection, sketch: Sketch, caption_width: float) -> tuple[float, float]:
    """The caption's lower left corner: on the box or, where there is none, on the shape's highest point."""
    left, top, right, _ = one.box_xyxy.tolist()
    if not sketch.rings:
        return left, top
    ring = max(sketch.rings, key=len)
    x, y = ring[ring[:, 1].argmin()].tolist()
    return max(left, min(x - caption_width / 2, right - caption_width)), y


def one_line(name: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in name[:200]).split())


def colour_of(number: int) -> tuple[int, ...]:
    """Light enough for black text; the golden ratio keeps neighbouring ids apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.6, 1.0))
