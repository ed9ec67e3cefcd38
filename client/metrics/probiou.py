"""The AP of oriented boxes by ProbIoU (Llerena and others, 2021), which is what Ultralytics reports."""

from statistics import fmean

import hotcoco
import numpy as np

from dalidet.boxes import BoxMatches
from dalidet.client.metrics.tables import IOUS, Floats, Tables, rows_by_value

_TINY = 1e-9


def probiou(first: Floats, second: Floats) -> Floats:
    """(n, m): one less the Hellinger distance between the Gaussians that have the boxes' means and covariances."""
    ours, theirs = _covariances(first)[:, :, None], _covariances(second)[:, None]
    across, down, skew = joint = (ours + theirs) / 2
    x, y = first[:, None, 0] - second[:, 0], first[:, None, 1] - second[:, 1]
    spread = np.maximum(_determinants(joint), _TINY)
    apart = (down * x**2 + across * y**2 - 2 * skew * x * y) / (8 * spread)
    shared = np.exp(-apart.clip(0)) * np.sqrt(np.sqrt(_determinants(ours) * _determinants(theirs)) / spread)
    return np.asarray(1 - np.sqrt((1 - shared).clip(0)))


def ap_by_probiou(tables: Tables) -> float | None:
    """By COCO's matching and thresholds, so that only the overlap differs from `ap_oriented`."""
    truth, found, objects = tables.truth, tables.found, tables.objects
    assert truth.shapes is not None and found.shapes is not None
    right, ignored = np.zeros((2, len(IOUS), len(found)), bool)
    detections = rows_by_value(found.cells, np.argsort(-found.scores, kind="stable"))
    for cell, labels in rows_by_value(truth.cells).items():
        if (rows := detections.get(cell)) is not None:
            overlap = probiou(found.shapes[rows].astype(float), truth.shapes[labels])
            for level, least in enumerate(IOUS):
                fits = overlap >= least
                right[level, rows] = BoxMatches(overlap, fits & objects[labels]).partners() >= 0
                ignored[level, rows] = ~right[level, rows] & (fits & ~objects[labels]).any(axis=1)
    by_class, aps = rows_by_value(found.categories), []
    for number, labels in rows_by_value(truth.categories, np.flatnonzero(objects)).items():
        rows = by_class.get(number, labels[:0])
        for hits, passed_over in zip(right[:, rows], ignored[:, rows], strict=True):
            aps.append(hotcoco.metrics.average_precision(found.scores[rows], hits, len(labels), passed_over))
    return fmean(aps) if aps else None


def _covariances(boxes: Floats) -> Floats:
    """(3, n): the variances along x and y, and their covariance."""
    (along, across), cos, sin = boxes[:, 2:4].T ** 2 / 12, np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    return np.array([along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin])


def _determinants(covariances: Floats) -> Floats:
    return np.asarray((covariances[0] * covariances[1] - covariances[2] ** 2).clip(0))
