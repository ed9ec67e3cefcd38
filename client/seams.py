"""Joins what overlapping views of one picture have found, so that each object has one box."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dalidet.client.detections import Detections

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the picture
Boxes = NDArray[np.float32]

_SAME_OBJECT_IOU = 0.5
_AT_THE_EDGE = 0.01  # of a window's side


@dataclass(frozen=True)
class View:
    window: Window
    found: Detections  # in the window's own pixels


def join(whole: View, tiles: Sequence[View]) -> Detections:
    """The detections of all views in the picture's pixels, best first."""
    views = [whole, *tiles]
    owners = np.repeat(np.arange(len(views)), [len(view.found) for view in views])
    windows = np.array([view.window for view in views], np.float32)
    boxes = np.concatenate([view.found.boxes_xyxy for view in views]) + windows[owners][:, [0, 1, 0, 1]]
    scores = np.concatenate([view.found.scores for view in views])
    class_ids = np.concatenate([view.found.class_ids for view in views])
    cut = _is_cut(boxes, windows[owners], windows[0])
    order = np.lexsort((-scores, cut))
    rank = np.argsort(order)
    keep = np.ones(len(scores), bool)
    for one, other in _matches(boxes, class_ids, owners, windows):
        keep[np.where(rank[one] > rank[other], one, other)] = False
    kept = np.flatnonzero(keep)[np.argsort(-scores[keep], kind="stable")]
    return Detections(boxes[kept], scores[kept], class_ids[kept])


def _is_cut(boxes: Boxes, windows: Boxes, picture: Boxes) -> NDArray[np.bool_]:
    margins = _AT_THE_EDGE * np.tile(windows[:, 2:] - windows[:, :2], 2)
    return np.asarray(((np.abs(boxes - windows) < margins) & (windows != picture)).any(axis=1))


def _matches(
    boxes: Boxes, class_ids: NDArray[np.int32], owners: NDArray[np.intp], windows: Boxes
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    for first, window in enumerate(windows):
        for second in range(first + 1, len(windows)):
            low, high = np.maximum(window[:2], windows[second, :2]), np.minimum(window[2:], windows[second, 2:])
            if (low < high).all():
                ones, others = np.flatnonzero(owners == first), np.flatnonzero(owners == second)
                a, b = (boxes[rows].clip(np.tile(low, 2), np.tile(high, 2)) for rows in (ones, others))
                shared = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(2)
                union = (a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared
                same = (shared > _SAME_OBJECT_IOU * union) & (class_ids[ones, None] == class_ids[others])
                rows, columns = np.nonzero(same)
                yield ones[rows], others[columns]
