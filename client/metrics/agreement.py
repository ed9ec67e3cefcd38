"""Where two answers for one image agree. Both must number their classes alike."""

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, BoxMatches, box_iou, match_boxes
from dalidet.detections import Detections


def partners_in(other: Detections, one: Detections, *, by_shapes: bool = False) -> NDArray[np.int64]:
    """For each of `one`, best first, the detection of `other` with its class and an overlap of 0.5, or -1."""
    if not (by_shapes and one and other):
        return matches_in(other, one).partners()
    same_class = one.class_ids[:, None] == other.class_ids
    return match_boxes(one, other, allowed=same_class, measure=_overlap_or_identity).partners()


def matches_in(other: Detections, one: Detections) -> BoxMatches:
    """Every pair of boxes that `partners_in` chooses from."""
    same_class = one.class_ids[:, None] == other.class_ids
    return match_boxes(one.boxes_xyxy, other.boxes_xyxy, allowed=same_class, measure=_iou_or_identity)


def _overlap_or_identity(one: Detections, other: Detections) -> Boxes:
    """An empty mask overlaps nothing, but it does agree with another in the same box."""
    overlap = one.overlap(other)
    for row, column in np.argwhere((overlap == 0) & (_iou_or_identity(one.boxes_xyxy, other.boxes_xyxy) >= 0.5)):
        overlap[row, column] = one.shapes[[row]].to_json() == other.shapes[[column]].to_json()
    return overlap


def _iou_or_identity(first: Boxes, second: Boxes) -> Boxes:
    """An empty box overlaps nothing, but it does agree with itself."""
    return np.maximum(box_iou(first, second), (first[:, None] == second).all(axis=2))
