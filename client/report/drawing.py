"""Draws detections on their photo."""

import colorsys
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dalidet.admit.images import read_rgb
from dalidet.data.large_images import at_any_size
from dalidet.detections import Detections

_QUALITY = 92


def save_drawn(image_file: bytes, detections: Detections, target: Path | IO[bytes]) -> None:
    picture = at_any_size(lambda: draw(image_file, detections))
    picture.save(target, "JPEG", quality=_QUALITY)  # Pillow removes a file that it cannot finish


def draw(image_file: bytes, detections: Detections) -> Image.Image:
    return draw_on(read_rgb(image_file), detections)


def draw_on(picture: Image.Image, detections: Detections) -> Image.Image:
    """Changes `picture`, and returns it."""
    pen = ImageDraw.Draw(picture)
    # By the picture, unless its objects are so small that such captions would bury them.
    sides = (detections.boxes_xyxy[:, 2:] - detections.boxes_xyxy[:, :2]).max(axis=1)
    unit = max(2, round(min(max(picture.size) / 320, float(np.median(sides)) / 40 if len(sides) else 0)))
    font = ImageFont.load_default(7 * unit)
    rows = list(detections[::-1])
    for one in rows:
        pen.rectangle(one.box_xyxy.tolist(), outline=_colour(one.class_id), width=unit)
    for one in rows:  # captions go over every box, the best on top
        x, y = one.box_xyxy[:2].tolist()
        caption = f"{_one_line(one.class_name)} {one.score:.2f}"
        width, height = pen.textlength(caption, font) + 2 * unit, 9 * unit
        left, top = max(0, min(x, picture.width - width)), max(0, y - height)
        pen.rectangle((left, top, left + width, top + height), fill=_colour(one.class_id))
        pen.text((left + unit, top), caption, fill="black", font=font)
    return picture


def _one_line(name: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in name[:200]).split())


def _colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black text; the golden ratio keeps neighbouring ids apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.6, 1.0))
