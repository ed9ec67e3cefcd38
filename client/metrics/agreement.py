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
    return match_boxes(one, other, allowed=same_class, measure=shape_overlap).partners()


def matches_in(other: Detections, one: Detections) -> BoxMatches:
    """Every pair of boxes that `partners_in` chooses from."""
    same_class = one.class_ids[:, None] == other.class_ids
    return match_boxes(one.boxes_xyxy, other.boxes_xyxy, allowed=same_class, measure=thickened_iou)


def shape_overlap(one: Detections, other: Detections) -> Boxes:
    """An empty mask overlaps nothing, but it does agree with another in the same box. In a flat box, any shapes do."""
    overlap, by_boxes = one.overlap(other), thickened_iou(one.boxes_xyxy, other.boxes_xyxy)
    for row, column in np.argwhere((overlap == 0) & (by_boxes >= 0.5)):
        overlap[row, column] = one.shapes[[row]].to_json() == other.shapes[[column]].to_json()
    return np.where(is_flat(one.boxes_xyxy)[:, None], by_boxes, overlap)


def is_flat(boxes: Boxes) -> NDArray[np.bool_]:
    """Which are less than a pixel wide or high. A box in the canvas's padding is clipped to such a line."""
    return np.asarray(_lacking(boxes).any(axis=1))


def thickened_iou(first: Boxes, second: Boxes) -> Boxes:
    """A flat box overlaps nothing, not even its twin. So each side counts as at least a pixel."""
    return box_iou(*(boxes + np.hstack([-_lacking(boxes), _lacking(boxes)]) / 2 for boxes in (first, second)))


def _lacking(boxes: Boxes) -> Boxes:
    """How far each box's width and height are below one pixel."""
    return np.maximum(1 - (boxes[:, 2:] - boxes[:, :2]), 0)
