"""The tracker's HOTA on two labelled sequences. benchmarks/tracking.py gets the same figures from TrackEval."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from dalidet.boxes import box_iou
from dalidet.client import Detections, Tracker


def rows_of(path):
    """Of frame, id, x1, y1, x2, y2 and score."""
    rows = np.loadtxt(path, delimiter=",", usecols=range(7))
    rows[:, 4:6] += rows[:, 2:4]
    return rows


def hota(frames):
    """By Luiten and others, 2021. A frame is its true ids, its track ids, and the IoU of their boxes."""
    shared, true_lengths, lengths = np.zeros((100, 200)), np.zeros((100, 1)), np.zeros(200)
    for truth, tracks, iou in frames:
        shared[np.ix_(truth, tracks)] += iou / np.maximum(iou.sum(0) + iou.sum(1)[:, None] - iou, 1e-9)
        true_lengths[truth] += 1
        lengths[tracks] += 1
    alignment, alphas = shared / np.maximum(true_lengths + lengths - shared, 1), np.arange(1, 20) / 20
    matches = np.zeros((*shared.shape, len(alphas)))
    for truth, tracks, iou in frames:
        rows, columns = linear_sum_assignment(alignment[np.ix_(truth, tracks)] * iou, maximize=True)
        matches[truth[rows], tracks[columns]] += iou[rows, columns, None] >= alphas
    association = (matches**2 / np.maximum((true_lengths + lengths)[..., None] - matches, 1)).sum((0, 1))
    return 100 * np.sqrt(association / (true_lengths.sum() + lengths.sum() - matches.sum((0, 1)))).mean()


@pytest.mark.parametrize(("name", "rate", "of_trackers"), [("TUD-Campus", 25, 49.5), ("PETS09-S3MF1", 7, 61.5)])
def test_hota_is_at_most_one_below_that_of_the_trackers_package(data, name, rate, of_trackers):
    labels, answers = (rows_of(data / "mot" / name / file) for file in ("gt/gt.txt", "det/yolov8n.txt"))
    tracker, frames = Tracker(), []
    for number in range(1, int(labels[:, 0].max()) + 1):
        truth, rows = labels[labels[:, 0] == number], np.float32(answers[answers[:, 0] == number])
        found = Detections(rows[:, 2:6], rows[:, 6], np.zeros(len(rows), np.int32))
        found = tracker.update(found, number / rate).above(0.5)
        frames.append((truth[:, 1].astype(int), found.track_ids, box_iou(truth[:, 2:6], found.boxes_xyxy)))
    assert hota(frames) >= of_trackers - 1
