"""Where two answers for one image agree. Both must number their classes alike."""

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import overlaps, pair_up
from dalidet.detections import Detections


def partners_in(other: Detections, one: Detections) -> NDArray[np.int64]:
    """For each of `one`, best first, the detection of `other` with its class and an IoU of 0.5, or -1."""
    fit = overlaps(one.boxes_xyxy, other.boxes_xyxy)
    fit[(one.boxes_xyxy[:, None] == other.boxes_xyxy).all(axis=2)] = 1  # an empty box overlaps nothing
    return pair_up(fit * (fit >= 0.5) * (one.class_ids[:, None] == other.class_ids))
