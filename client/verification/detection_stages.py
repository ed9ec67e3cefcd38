"""Checks network, box mapping and classes. The reference is given the server's own pixels, so the two must agree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, match_boxes
from dalidet.builds.card import Precision
from dalidet.client.metrics.tables import Flags
from dalidet.client.metrics.verdicts.twins import MIN_BEST, Pair, best_of
from dalidet.client.verification.pixel_stages import Finding
from dalidet.detections import Detections
from dalidet.tasks.keypoints import Keypoints
from dalidet.thresholds import CONFIDENT

_MIN_SHARE = 0.8
# Of a score, and of a box's edge as a share of the image's long side. fp16 needs the wider ones.
SCORE_TOLERANCE = {"fp32": 0.01, "fp16": 0.08}
BOX_TOLERANCE = {"fp32": 0.002, "fp16": 0.01}


class _Served(NamedTuple):
    """For each of the reference's best detections, whether one with its score was served."""

    whole: Flags  # with its box and its class
    in_place: Flags  # with its box
    in_class: Flags  # with its class
    score_error: NDArray[np.float32]  # against the served detection of the same rank


def check_detections(pairs: Sequence[Pair], precision: Precision) -> Finding | None:
    each = [_served(pair, precision) for pair in pairs]
    if not any(one.whole.size for one in each):
        return None
    whole, in_place, in_class, score_error = (np.concatenate(values).mean() for values in zip(*each, strict=True))
    if whole >= _MIN_SHARE:
        return None
    share = f"given the same pixels, the server has only {whole:.0%} of the reference's best detections"
    if in_place >= _MIN_SHARE:
        return Finding("classes", "the boxes and scores are the reference's, but the classes are not", share)
    if in_class >= _MIN_SHARE and score_error < SCORE_TOLERANCE[precision] / 4:
        return Finding("box_mapping", "the scores and classes are the reference's, but the boxes lie elsewhere", share)
    scores = f"{share}, and their scores differ by {score_error:.3f} on average"
    return Finding("network", "the served network gives other answers than the reference for the same pixels", scores)


def alike(one: Detections, other: Detections, score_tolerance: float, tolerance_px: float) -> tuple[Flags, Flags]:
    """Two (n, m) tables of the pairs that have the same score: those with the same box, and with the same class."""
    close = np.abs(one.scores[:, None] - other.scores) <= score_tolerance
    in_place = match_boxes(one.boxes_xyxy, other.boxes_xyxy, allowed=close, measure=_nearness, least=-tolerance_px)
    return in_place.fits, close & (one.class_ids[:, None] == other.class_ids)


def _nearness(first: Boxes, second: Boxes) -> Boxes:
    """The pixels between the two edges that lie furthest apart, as a negative number."""
    return np.asarray(-np.abs(first[:, None] - second).max(axis=2))


def _served(pair: Pair, precision: Precision) -> _Served:
    served, best = pair.served, best_of(clipped(pair.expected, pair.size_hw))
    if served and len(served.above(CONFIDENT)) == len(served):
        best = best[: max(len(served), MIN_BEST)]  # max_detections may have cut the list
    in_place, in_class = alike(best, served, SCORE_TOLERANCE[precision], BOX_TOLERANCE[precision] * max(pair.size_hw))
    by_rank = np.abs(best.scores - np.pad(served.scores, (0, len(best)))[: len(best)])
    return _Served((in_place & in_class).any(axis=1), in_place.any(axis=1), in_class.any(axis=1), by_rank)


def clipped(found: Detections, size_hw: tuple[int, int]) -> Detections:
    return replace(found, boxes_xyxy=found.boxes_xyxy.clip(0, np.array(size_hw[::-1] * 2, np.float32)))


def all_inside(found: Detections, size_hw: tuple[int, int]) -> Detections:
    """A reference's answer as the server must give it: keypoints, too, are moved onto the picture."""
    if found.keypoints is not None:
        found = replace(found, shapes=Keypoints(found.keypoints.clip(0, np.array([*size_hw[::-1], 1], np.float32))))
    return clipped(found, size_hw)
