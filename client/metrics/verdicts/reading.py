"""Whether the labels show that boxes are measured against the wrong frame. The reference may share that reading.

A picture that is padded to a canvas fills it along one axis only. Boxes that are relative to the canvas and read as
relative to the picture, or the reverse, are therefore scaled along the other axis, by as much as the two shapes differ.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dalidet.boxes import box_iou
from dalidet.client.metrics.tables import Floats, Found, Tables, Truth
from dalidet.client.metrics.verdicts.judgement import Decision

Orientation = Literal["wide", "tall", "square"]

_CANVAS_ASPECTS = (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16)
_SQUARE = 1.1  # the long side over the short
_MIN_GAIN = 0.1  # of IoU, in one image and on average
_MIN_TOTAL_GAIN = 0.5
_MIN_FIT = 0.5  # an IoU: rescaled boxes of a dead model do not reach it
_MIN_IMPROVED = 3  # images
_MAX_IMAGES = 300  # of each shape


class _Rescaling(NamedTuple):
    canvas_aspect: float
    power: int  # 1 stretches the boxes, and -1 squeezes them
    centre: float  # of the scaling, as a share of the picture: 0.5 where the padding is on both sides


_RESCALINGS = [_Rescaling(*one) for one in itertools.product(_CANVAS_ASPECTS, (1, -1), (0.0, 0.5))]


@dataclass(frozen=True)
class Misreading:
    """Of the pictures of one shape. A fit is the mean IoU of the best detections with their labels."""

    shape: Orientation
    images: int
    improved: int
    fit: float
    fit_if_rescaled: float
    outcome: Decision


def shape_of(size_hw: tuple[int, int]) -> Orientation:
    height, width = size_hw
    if width > _SQUARE * height:
        return "wide"
    return "tall" if height > _SQUARE * width else "square"


def find_misreading(tables: Tables, sizes_hw: Sequence[tuple[int, int] | None]) -> Misreading | None:
    """`sizes_hw` has each image's size, where it is known. Not settled if only one or two pictures show it."""
    fits: dict[Orientation, list[Floats]] = {"wide": [], "tall": [], "square": []}
    labels = tables.truth[tables.objects & np.isin(tables.truth.categories, list(tables.matched))]
    each = zip(labels.by_image(tables.images), tables.checked().by_image(tables.images), sizes_hw, strict=True)
    for truth, found, size_hw in each:
        if size_hw and len(truth) and len(found) and len(same_shape := fits[shape_of(size_hw)]) < _MAX_IMAGES:
            same_shape.append(_fits(truth, found[: len(truth)], size_hw))
    return max(_misreadings(fits), key=lambda one: one.improved, default=None)


def _misreadings(fits: dict[Orientation, list[Floats]]) -> Iterator[Misreading]:
    for shape, rows in fits.items():
        if not rows:
            continue
        table = np.array(rows)
        as_served, rescaled = table[:, 0], table[:, table.sum(axis=0).argmax()]
        gains = rescaled - as_served
        if gains.mean() >= _MIN_GAIN and gains.sum() >= _MIN_TOTAL_GAIN and rescaled.mean() >= _MIN_FIT:
            improved = int((gains >= _MIN_GAIN).sum())
            outcome: Decision = "failed" if improved >= _MIN_IMPROVED else "not settled"
            yield Misreading(shape, len(rows), improved, float(as_served.mean()), float(rescaled.mean()), outcome)


def _fits(truth: Truth, best: Found, size_hw: tuple[int, int]) -> Floats:
    """As served, and then after each rescaling. A detection weighs as much as it scores."""
    boxes = best.boxes_xyxy
    versions = [boxes, *(_rescaled(boxes, size_hw, one) for one in _RESCALINGS)]
    overlap = box_iou(np.concatenate(versions), truth.boxes_xyxy).reshape(len(versions), len(best), len(truth))
    closest = (overlap * (best.categories[:, None] == truth.categories)).max(axis=2)
    return np.asarray(closest @ best.scores / max(best.scores.sum(), 1e-9))


def _rescaled(boxes: Floats, size_hw: tuple[int, int], rescaling: _Rescaling) -> Floats:
    size_xy = np.array(size_hw[::-1], float)
    filled = size_xy / [rescaling.canvas_aspect, 1]
    scale = np.tile((filled.max() / filled) ** rescaling.power, 2)
    centre = np.tile(size_xy, 2) * rescaling.centre
    return np.asarray(centre + (boxes - centre) * scale)
