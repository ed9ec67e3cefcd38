"""Gives each object of a video one id, by ByteTrack's method (Zhang and others, 2022).

Strong boxes are matched to the tracks first. Weak boxes then continue the tracks that are left, and start none.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_area, box_iou
from dalidet.client.tracking import motion
from dalidet.detections import NO_TRACK, Detections
from dalidet.thresholds import CONFIDENT, Thresholds

WEAKEST_SCORE = 0.1  # of a box that continues a track
LOST_S = 1.5  # a track ends at a frame without it, once it has not been seen for this long
LONGEST_GAP_S = 10.0  # all tracks end if no frame comes for this long

_LEAST_IOU, _LEAST_DOUBTFUL_IOU = 0.2, 0.4  # the second for a box that is weak or of another class
_FARTHEST, _FARTHEST_IF_MISSED = 4.0, 1.5  # from where an object was expected, in sizes of its box
_MISSED_S = 0.2
_REPEAT_IOU = 0.8
_TRACK = np.dtype([("id", np.int64), ("class_id", np.int32), ("seen_s", float), ("is_repeat", bool)])


class _Seen(NamedTuple):
    """The usable boxes of a frame."""

    boxes: Boxes
    tracks: NDArray[Any]  # what each would make of a track
    is_strong: NDArray[np.bool_]
    repeats: NDArray[np.bool_]  # (m, m), from `repeats`


class Tracker:
    """Follows the objects of one video or camera. The same frames always give the same ids.

    Every box that reaches its class's threshold, by default 0.5, gets an id. New ones count up from `first_id`.
    """

    def __init__(self, first_id: int = 1, thresholds: Thresholds | None = None) -> None:
        self.next_id = first_id
        self._thresholds = _for_starting(thresholds or Thresholds())
        self._tracks: NDArray[Any] = np.zeros(0, _TRACK)
        self._states = motion.started(np.zeros((0, 4)))
        self._seconds = -math.inf

    def update(self, found: Detections, seconds: float) -> Detections:
        """Returns the same rows with `track_ids`, which are -1 for weak boxes that continue no track.

        Give it each frame's whole answer, and apply the thresholds afterwards. `seconds` is the frame's time.
        """
        if is_break(self._seconds, seconds):
            self._keep(np.zeros(len(self._tracks), bool))
        elif len(self._tracks):
            self._states = motion.predicted(self._states, max(seconds - self._seconds, 0))
        rows = ((found.scores >= WEAKEST_SCORE) & np.isfinite(found.boxes_xyxy).all(axis=1)).nonzero()[0]
        track_ids = np.full(len(found), NO_TRACK)
        if len(rows):
            seen = self._seen(found, rows, seconds)
            self._continue(seen)
            self._start(seen)
            track_ids[rows] = seen.tracks["id"]
        self._keep(seconds - self._tracks["seen_s"] <= LOST_S)
        self._seconds = seconds
        return replace(found, track_ids=track_ids)

    def _seen(self, found: Detections, rows: NDArray[Any], seconds: float) -> _Seen:
        boxes, scores, class_ids = found.boxes_xyxy[rows].astype(float), found.scores[rows], found.class_ids[rows]
        is_strong = scores >= self._thresholds.for_classes(class_ids)
        repeated = repeats(boxes, class_ids, scores + is_strong)
        tracks = np.empty(len(rows), _TRACK)
        tracks["id"], tracks["class_id"], tracks["seen_s"] = NO_TRACK, class_ids, seconds
        tracks["is_repeat"] = repeated.any(axis=1)
        return _Seen(boxes, tracks, is_strong, repeated)

    def _continue(self, seen: _Seen) -> None:
        pairs = self._match(seen)
        tracks, rows = np.fromiter(pairs, int), np.fromiter(pairs.values(), int)
        seen.tracks["id"][rows] = self._tracks["id"][tracks]
        self._tracks[tracks] = seen.tracks[rows]
        self._states[tracks] = motion.corrected(self._states[tracks], seen.boxes[rows])

    def _match(self, seen: _Seen) -> dict[int, int]:
        """The row of `seen` for each track that goes on."""
        is_alike = self._tracks["class_id"][:, None] == seen.tracks["class_id"]
        if seen.repeats.any():
            # A box also has the classes of its repeats. NumPy multiplies floats far faster than it does booleans.
            is_alike |= is_alike.astype(np.float32) @ seen.repeats.astype(np.float32) > 0
        # An object's track stays with its best box, whichever class that has in this frame.
        is_allowed = self._tracks["is_repeat"][:, None] == seen.tracks["is_repeat"]
        is_likely = is_allowed & is_alike & seen.is_strong
        overlap = box_iou(motion.corners(self._states), seen.boxes)
        fits = is_allowed & (overlap >= np.where(is_likely, _LEAST_IOU, _LEAST_DOUBTFUL_IOU))
        pairs: dict[int, int] = {}
        _pair_off((overlap + seen.is_strong) * fits, pairs)  # so that strong boxes rank above all weak ones
        is_likely[list(pairs)] = is_likely[:, list(pairs.values())] = False
        if is_likely.any():  # what is fast or small may be clear of where it was expected
            farthest = np.where(self._seconds - self._tracks["seen_s"] > _MISSED_S, _FARTHEST_IF_MISSED, _FARTHEST)
            _pair_off(motion.nearness(self._states, seen.boxes, farthest) * is_likely, pairs)
        return pairs

    def _start(self, seen: _Seen) -> None:
        rows = (seen.is_strong & (seen.tracks["id"] == NO_TRACK)).nonzero()[0]
        if len(rows):
            seen.tracks["id"][rows] = np.arange(self.next_id, self.next_id + len(rows))
            self.next_id += len(rows)
            self._tracks = np.concatenate([self._tracks, seen.tracks[rows]])
            self._states = np.concatenate([self._states, motion.started(seen.boxes[rows])])

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        if not is_kept.all():
            self._tracks, self._states = self._tracks[is_kept], self._states[is_kept]


def is_break(last_s: float, seconds: float) -> bool:
    """Whether two frames in a row are too far apart for any track to go on, or the clock was set back."""
    return not -LOST_S <= seconds - last_s <= LONGEST_GAP_S


def repeats(boxes_xyxy: Boxes, class_ids: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.bool_]:
    """(n, n): whether a row repeats a column's better box under another class, as for a van that is car and truck."""
    is_rival = class_ids[:, None] != class_ids
    if is_rival.any():
        # A DETR gives hundreds of weak boxes, so the overlap is measured only where the corners are near.
        for start, end in (boxes_xyxy[:, ::2].T, boxes_xyxy[:, 1::2].T):
            reach = (end - start) * (1.001 / _REPEAT_IOU - 1)
            is_rival &= (start >= (start - reach)[:, None]) & (start <= (start + reach)[:, None])
        rows, columns = np.divmod(np.flatnonzero(is_rival), len(is_rival))
        rank, own, other = (-scores).argsort(kind="stable").argsort(), boxes_xyxy[rows], boxes_xyxy[columns]
        shared = (np.minimum(own[:, 2:], other[:, 2:]) - np.maximum(own[:, :2], other[:, :2])).clip(0).prod(axis=1)
        overlap = shared / np.maximum(box_area(own) + box_area(other) - shared, 1e-9)
        is_rival[rows, columns] = (rank[rows] > rank[columns]) & (overlap >= _REPEAT_IOU)
    return np.asarray(is_rival)


def _for_starting(thresholds: Thresholds) -> Thresholds:
    """A threshold that lets even the weakest boxes through asks to see them, and not to trust them."""

    def trusted(least: float) -> float:
        return least if least > WEAKEST_SCORE else CONFIDENT

    by_class = {class_id: trusted(least) for class_id, least in thresholds.by_class.items()}
    return Thresholds(trusted(thresholds.min_score), by_class)


def _pair_off(merit: NDArray[Any], pairs: dict[int, int]) -> None:
    """Adds to `pairs` a column for each free row, best pair first. Only a merit above 0 makes a pair."""
    rows, columns = (merit > 0).nonzero()
    order, taken = (-merit[rows, columns]).argsort(kind="stable"), set(pairs.values())
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
