"""Each detection of the server and of its reference, beside its twin on the other side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dalidet.boxes import BoxMatches, box_area
from dalidet.client.metrics.agreement import matches_in
from dalidet.client.metrics.tables import SIZES, Flags, Floats, Integers
from dalidet.detections import Detections
from dalidet.thresholds import CONFIDENT

MIN_BEST = 5  # an image's best detections, however low they score
NMS_RIVAL_IOU = 0.45  # boxes that overlap so much compete in NMS, where a near tie may fall either way
_RIVAL_IOU = 0.3  # a box that overlaps so much may have won a near tie, in NMS or between two queries
_SAME_BOX_IOU = 0.7  # with another class, after a near tie between the two
_TRACE_SCORE = 1 / 3  # of a detection's own
_SIZE_CUSHION = 0.05  # of the image's long side, added to a box's size: rounding is no finer for a tiny box
_SHAPE_CUSHION = 0.02  # likewise, for its mask, keypoints or oriented box


class Pair(NamedTuple):
    """Two answers for one image, both in the reference's class ids."""

    served: Detections
    expected: Detections
    size_hw: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Twins:
    """Parallel arrays with an entry for each detection of either side. A twin has its class and an IoU of 0.5."""

    images: Integers
    served: Flags
    scores: Floats
    class_ids: Integers
    best: Flags  # among its side's `best_of` the image
    small: Flags
    has_twin: Flags
    has_trace: Flags  # the other side has a twin or a rival, with a score of the same order
    twin_scores: Floats  # 0 without a twin
    shifts: Floats  # (n, 4): from each edge to its twin's, as a share of the box's size
    shape_errors: Floats  # by `shape_errors`, of the best that have a twin; else 0

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))


def best_of(found: Detections) -> Detections:
    """The confident detections of an image, or else its few best."""
    return found[: max(MIN_BEST, int((found.scores >= CONFIDENT).sum()))]


def shape_errors(one: Detections, other: Detections, size_hw: tuple[int, int]) -> Floats:
    """How far the shape of each row is from that of the other's same row, from 0 to 1. Boxes alone have none."""
    if not one:
        return np.zeros(0)
    if one.shapes.name != other.shapes.name:
        return np.ones(len(one))
    return np.nan_to_num(one.shapes.errors_against(other.shapes, one.boxes_xyxy, _SHAPE_CUSHION * max(size_hw)), nan=1)


def twins_in(other: Detections, one: Detections, *, among: Flags | None = None) -> tuple[Integers, Floats]:
    """For each of `one`, the row of its twin in `other`, or -1; and the (n, m) IoU of all their boxes.

    `among` has the pairs that may be twins, in place of those with one class and an IoU of 0.5.
    """
    overlap, fits = matches_in(other, one)
    # A confident box often has faint copies, one of which may lie closer than its twin.
    likeness = overlap - np.abs(one.scores[:, None] - other.scores)
    return BoxMatches(likeness, fits if among is None else among).partners(), overlap.astype(np.float64)


def find_twins(pairs: Sequence[Pair]) -> Twins:
    sides = [_one_side(0, Pair(Detections.empty(), Detections.empty(), (1, 1)), served=True)]
    sides += [_one_side(image, pair, served=served) for image, pair in enumerate(pairs) for served in (True, False)]
    return Twins(*map(np.concatenate, zip(*(vars(side).values() for side in sides), strict=True)))


def _one_side(image: int, pair: Pair, *, served: bool) -> Twins:
    one, other = (pair.served, pair.expected) if served else (pair.expected, pair.served)
    boxes, same_class = one.boxes_xyxy, one.class_ids[:, None] == other.class_ids
    partners, overlap = twins_in(other, one)
    rows = np.flatnonzero(partners >= 0)
    twins = other[partners[rows]]

    twin_scores, shifts = np.zeros(len(one)), np.zeros((len(one), 4))
    twin_scores[rows] = twins.scores
    sizes = boxes[rows, 2:] - boxes[rows, :2] + _SIZE_CUSHION * max(pair.size_hw)
    shifts[rows] = (twins.boxes_xyxy - boxes[rows]) / np.tile(sizes, 2)
    errors, best = np.zeros(len(one)), rows[rows < len(best_of(one))]
    errors[best] = shape_errors(one[best], twins[: len(best)], pair.size_hw)

    near = overlap >= np.where(same_class, _RIVAL_IOU, _SAME_BOX_IOU)
    return Twins(
        images=np.full(len(one), image),
        served=np.full(len(one), served),
        scores=one.scores.astype(np.float64),
        class_ids=one.class_ids.astype(np.int64),
        best=np.arange(len(one)) < len(best_of(one)),
        small=box_area(boxes) < SIZES["small"][1],
        has_twin=partners >= 0,
        has_trace=(near & (other.scores >= _TRACE_SCORE * one.scores[:, None])).any(axis=1),
        twin_scores=twin_scores,
        shifts=shifts,
        shape_errors=errors,
    )
