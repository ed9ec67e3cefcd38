"""Gives each object of a video one id, by ByteTrack's method (Zhang and others, 2022).

Confident boxes are matched to the tracks first. Weak boxes then continue the tracks that are left, and start none.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_iou
from dalidet.client.tracking import motion
from dalidet.detections import NO_TRACK, Detections
from dalidet.thresholds import Thresholds

WEAKEST_SCORE = 0.1  # of a box that continues a track
WEAKEST_START = 0.25  # of a box that starts one, however low the threshold is
LOST_S = 1.5  # a track ends at a frame without it, once it has not been seen for this long
LONGEST_GAP_S = 10.0  # all tracks end if no frame comes for this long

_LEAST_IOU, _LEAST_WEAK_IOU, _LEAST_IOU_OF_OTHER_CLASS = 0.2, 0.4, 0.4
_DOUBLE_IOU = 0.8
_TRACK = np.dtype([("id", np.int64), ("class_id", np.int32), ("seen_s", float), ("is_double", bool)])


class Tracker:
    """Follows the objects of one video or camera. The same frames always give the same ids.

    Ids count up from `first_id`. Every box that reaches its class's threshold and `WEAKEST_START` gets one.
    """

    def __init__(self, first_id: int = 1, thresholds: Thresholds | None = None) -> None:
        self.next_id = first_id
        self._thresholds = thresholds or Thresholds()
        self._tracks: NDArray[Any] = np.zeros(0, _TRACK)
        self._states = motion.started(np.zeros((0, 4)))
        self._seconds = -np.inf

    def update(self, found: Detections, seconds: float) -> Detections:
        """Returns the same rows with `track_ids`, which are `NO_TRACK` for weak boxes that continue no track.

        Give it each frame's whole answer, and apply the thresholds afterwards. `seconds` is the frame's time.
        """
        self._advance(seconds)
        is_strong = found.scores >= np.maximum(self._thresholds.for_classes(found.class_ids), np.float32(WEAKEST_START))
        is_usable = (found.scores >= WEAKEST_SCORE) & np.isfinite(found.boxes_xyxy).all(axis=1)
        rows = np.flatnonzero(is_usable)
        boxes = found.boxes_xyxy[rows].astype(float)
        seen = np.zeros(len(rows), _TRACK)
        seen["id"], seen["class_id"], seen["seen_s"] = NO_TRACK, found.class_ids[rows], seconds
        seen["is_double"] = doubles(boxes, seen["class_id"], found.scores[rows] + is_strong[rows])

        tracks, partners = self._match(boxes, seen, is_strong[rows])
        seen["id"][partners] = self._tracks["id"][tracks]
        self._tracks[tracks] = seen[partners]
        self._states[tracks] = motion.corrected(self._states[tracks], boxes[partners])
        self._keep(seconds - self._tracks["seen_s"] <= LOST_S)
        self._start(boxes, seen, np.flatnonzero(is_strong[rows] & (seen["id"] == NO_TRACK)))

        track_ids = np.full(len(found), NO_TRACK)
        track_ids[rows] = seen["id"]
        return replace(found, track_ids=track_ids)

    def _advance(self, seconds: float) -> None:
        if is_break(self._seconds, seconds):
            self._keep(np.zeros(len(self._tracks), bool))
        else:
            self._states = motion.predicted(self._states, max(seconds - self._seconds, 0))
        self._seconds = seconds

    def _match(self, boxes: Boxes, seen: NDArray[Any], is_strong: NDArray[np.bool_]) -> tuple[list[int], list[int]]:
        """The tracks that go on, and the row of `boxes` for each."""
        is_same_class = self._tracks["class_id"][:, None] == seen["class_id"]
        is_allowed = self._tracks["is_double"][:, None] == seen["is_double"]
        overlap = box_iou(motion.corners(self._states), boxes)
        least = np.where(is_same_class, np.where(is_strong, _LEAST_IOU, _LEAST_WEAK_IOU), _LEAST_IOU_OF_OTHER_CLASS)
        pairs: dict[int, int] = {}
        _pair_off((overlap + is_strong) * (is_allowed & (overlap >= least)), pairs)  # strong boxes rank above all weak
        if len(pairs) < len(self._tracks) and np.count_nonzero(is_strong[list(pairs.values())]) < is_strong.sum():
            # What is fast or small may have moved clear of its last box.
            _pair_off(motion.nearness(self._states, boxes) * (is_allowed & is_same_class & is_strong), pairs)
        return list(pairs), list(pairs.values())

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        if not is_kept.all():
            self._tracks, self._states = self._tracks[is_kept], self._states[is_kept]

    def _start(self, boxes: Boxes, seen: NDArray[Any], rows: NDArray[Any]) -> None:
        if len(rows):
            seen["id"][rows] = np.arange(self.next_id, self.next_id + len(rows))
            self.next_id += len(rows)
            self._tracks = np.concatenate([self._tracks, seen[rows]])
            self._states = np.concatenate([self._states, motion.started(boxes[rows])])


def is_break(last_s: float, seconds: float) -> bool:
    """Whether two frames in a row are too far apart for any track to go on, or the clock was set back."""
    return not -LOST_S <= seconds - last_s <= LONGEST_GAP_S


def doubles(boxes_xyxy: Boxes, class_ids: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.bool_]:
    """Which boxes repeat a better one under another class, as when a van is reported as a car and as a truck."""
    if (class_ids == class_ids[:1]).all():
        return np.zeros(len(class_ids), bool)
    rank = np.argsort(-scores, kind="stable").argsort()
    is_rival = (class_ids[:, None] != class_ids) & (rank[:, None] > rank)
    return np.asarray((is_rival & (box_iou(boxes_xyxy, boxes_xyxy) >= _DOUBLE_IOU)).any(axis=1))


def _pair_off(merit: NDArray[Any], pairs: dict[int, int]) -> None:
    """Adds to `pairs` a column for each free row, best pair first. Only a merit above 0 makes a pair."""
    rows, columns = np.nonzero(merit > 0)
    order, taken = np.argsort(-merit[rows, columns], kind="stable"), set(pairs.values())
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
