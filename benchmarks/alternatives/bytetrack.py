"""Runs the ByteTrack of `trackers`, and scores it and the given tracks with TrackEval. See ../tracking.py."""

import json
import sys

import numpy as np
import supervision
from trackers import ByteTrackTracker
from trackeval.metrics import HOTA

Frames = list[list[list[float]]]


def bytetrack(detections: Frames, rate: float) -> Frames:
    tracker, written = ByteTrackTracker(frame_rate=rate), []
    for frame in detections:
        rows = np.reshape(frame, (-1, 5))
        found = tracker.update(supervision.Detections(rows[:, :4], confidence=rows[:, 4]))
        written.append(np.column_stack([found.tracker_id, found.xyxy])[found.tracker_id >= 0].tolist())
    return written


def hota(truth: Frames, tracks: Frames) -> float:
    """Each row is an id and a box."""
    data, boxes = {}, {}
    for side, frames in (("gt", truth), ("tracker", tracks)):
        tables = [np.reshape(frame, (-1, 5)) for frame in frames]
        ids = np.unique(np.vstack(tables)[:, 0])
        data[f"{side}_ids"] = [np.searchsorted(ids, table[:, 0]) for table in tables]
        data |= {f"num_{side}_ids": len(ids), f"num_{side}_dets": sum(map(len, tables))}
        boxes[side] = [table[:, 1:] for table in tables]
    data["similarity_scores"] = list(map(supervision.box_iou_batch, boxes["gt"], boxes["tracker"]))
    return 100 * float(HOTA().eval_sequence(data)["HOTA"].mean())


if __name__ == "__main__":
    task = json.load(sys.stdin)
    contenders = {"trackers": bytetrack(task["detections"], task["rate"]), **task["tracks"]}
    print(", ".join(f"{name}: {hota(task['truth'], tracks):.1f}" for name, tracks in contenders.items()))
