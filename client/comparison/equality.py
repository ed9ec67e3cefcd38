"""Whether two replays gave the same answers, but for rounding."""

import numpy as np

from dalidet.boxes import box_iou
from dalidet.client.metrics.measures import BOXES, Measure
from dalidet.client.metrics.tables import Flags, Found, Tables
from dalidet.tasks.keypoints import AREA_PER_BOX

_SCORE_TOLERANCE = 0.02  # of the best score of either run
_CORNER_TOLERANCE, _CORNER_PIXELS = 0.01, 1.0  # of a box's longer side, and at least
_RIVAL_IOU = 0.45  # boxes that overlap so much compete in NMS, where a near tie may fall either way
_MIN_TWINS = 0.95  # of the detections


def have_equal_answers(base: Tables, new: Tables, max_detections: int) -> bool:
    """Whether nearly every detection has a twin, and the rest lost a near tie to a rival or a full list."""
    tolerance = _SCORE_TOLERANCE * max(one.found.scores.max(initial=0) for one in (base, new))
    twins = detections = 0
    for before, after in zip(base.found.by_image(base.images), new.found.by_image(new.images), strict=True):
        for one, other in ((before, after), (after, before)):
            clear = one[one.scores > tolerance]
            has_twin, has_rival = _counterparts(clear, other, tolerance, base.measure)
            cut_off = other.scores.min() if len(other) >= max_detections else 0
            if not (has_twin | has_rival | (clear.scores <= cut_off + tolerance)).all():
                return False
            twins += int(has_twin.sum())
            detections += len(clear)
    return twins >= _MIN_TWINS * detections


def _counterparts(one: Found, other: Found, tolerance: float, task: Measure) -> tuple[Flags, Flags]:
    """For each detection of `one`, whether `other` has its twin, and whether it has a rival that scores as well."""
    same_class = one.categories[:, None] == other.categories
    lead = one.scores[:, None] - other.scores
    reach = np.maximum(_CORNER_TOLERANCE * one.boxes_xywh[:, 2:].max(axis=1), _CORNER_PIXELS)
    in_place = np.abs(one.boxes_xyxy[:, None] - other.boxes_xyxy).max(axis=2) <= reach[:, None]
    twins = same_class & in_place & (np.abs(lead) <= tolerance)
    if task is not BOXES:
        twins &= _have_like_shapes(one, other, twins, task)
    rivals = same_class & (box_iou(one.boxes_xyxy, other.boxes_xyxy) >= _RIVAL_IOU) & (lead <= tolerance)
    return np.asarray(twins.any(axis=1)), np.asarray(rivals.any(axis=1))


def _have_like_shapes(one: Found, other: Found, pairs: Flags, task: Measure) -> Flags:
    """Of these `pairs`. An empty mask overlaps nothing, but it does equal itself."""
    assert one.shapes is not None and other.shapes is not None
    alike, areas = np.zeros_like(pairs), AREA_PER_BOX * other.boxes_xywh[:, 2:].prod(axis=1)
    for row, column in np.argwhere(pairs).tolist():
        ours, theirs = one.shapes[[row]], other.shapes[[column]]
        alike[row, column] = (ours == theirs).all() or task.overlap(ours, theirs, areas[[column]]).item() >= task.alike
    return alike
