"""Checks network, box mapping and classes. The reference is given the server's own pixels, so the two must agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.card import Precision
from dalidet.client.metrics.agreement import partners_in
from dalidet.client.verification.pixel_stages import Finding
from dalidet.detections import Detections
from dalidet.thresholds import CONFIDENT

_MIN_COMPARED = 5  # an image's best detections, however low they score
_MIN_SHARE = 0.8
# Of a score, and of a box's edge as a share of the image's long side. fp16 needs the wider ones.
SCORE_TOLERANCE = {"fp32": 0.01, "fp16": 0.08}
BOX_TOLERANCE = {"fp32": 0.002, "fp16": 0.01}


class Pair(NamedTuple):
    """Two answers for one image, both in the reference's class ids."""

    served: Detections
    expected: Detections
    size_hw: tuple[int, int]


class _Twins(NamedTuple):
    """For each of the reference's best detections, whether one with its score was served."""

    whole: NDArray[np.bool_]  # with its box and its class
    in_place: NDArray[np.bool_]  # with its box
    in_class: NDArray[np.bool_]  # with its class
    score_error: NDArray[np.float32]  # against the served detection of the same rank


def check_detections(pairs: Sequence[Pair], precision: Precision) -> Finding | None:
    twins = [_twins(pair, precision) for pair in pairs]
    if not any(one.whole.size for one in twins):
        return None
    whole, in_place, in_class, score_error = (np.concatenate(values).mean() for values in zip(*twins, strict=True))
    if whole >= _MIN_SHARE:
        return None
    share = f"on the same pixels, only {whole:.0%} of the reference's best detections are served"
    if in_place >= _MIN_SHARE:
        return Finding("classes", f"{share}: boxes and scores agree, but the classes do not")
    if in_class >= _MIN_SHARE and score_error < SCORE_TOLERANCE[precision] / 4:
        return Finding("box_mapping", f"{share}: scores and classes agree, but the boxes lie elsewhere")
    return Finding("network", f"{share}, and their scores differ by {score_error:.3f} on average")


def agreement(pair: Pair) -> tuple[int, int]:
    """How many of either side's confident detections the other side has too, and how many there are."""
    served, expected = (clipped(found, pair.size_hw) for found in (pair.served, pair.expected))
    matched = total = 0
    for one, other in ((served, expected), (expected, served)):
        one, other = one.above(CONFIDENT), other.above(CONFIDENT / 2)  # a score near the line may fall on either side
        matched += int((partners_in(other, one) >= 0).sum())
        total += len(one)
    return matched, total


def best_count(found: Detections) -> int:
    """How many of an image's detections are compared."""
    return min(len(found), max(_MIN_COMPARED, len(found.above(CONFIDENT))))


def _twins(pair: Pair, precision: Precision) -> _Twins:
    served, expected = pair.served, clipped(pair.expected, pair.size_hw)
    count = best_count(expected)
    if len(served) and len(served.above(CONFIDENT)) == len(served):
        count = min(count, max(len(served), _MIN_COMPARED))  # max_detections may have cut the list
    boxes, scores, classes = expected.boxes_xyxy[:count], expected.scores[:count], expected.class_ids[:count]
    close = np.abs(scores[:, None] - served.scores) <= SCORE_TOLERANCE[precision]
    in_place = np.abs(boxes[:, None] - served.boxes_xyxy).max(axis=2) <= BOX_TOLERANCE[precision] * max(pair.size_hw)
    in_class = classes[:, None] == served.class_ids
    by_rank = np.abs(scores - np.pad(served.scores, (0, count))[:count])
    whole, placed, classed = ((close & match).any(axis=1) for match in (in_place & in_class, in_place, in_class))
    return _Twins(whole, placed, classed, by_rank)


def clipped(found: Detections, size_hw: tuple[int, int]) -> Detections:
    return Detections(found.boxes_xyxy.clip(0, np.array(size_hw[::-1] * 2, np.float32)), found.scores, found.class_ids)
