"""The AP on many resamplings of the images, from one matching."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.client.metrics.judgement import Z_95, Interval
from dalidet.client.metrics.scoring import Tables, evaluator_for

RESAMPLES = 1000
Weights = NDArray[np.int32]  # (resamples, images): how often each image is drawn

_CELLS = 1 << 24  # of one working array


def draw_weights(images: int) -> Weights:
    """Seeded, so that a verdict can be repeated."""
    return np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES).astype(np.int32)


def interval_around(value: float, resampled: NDArray[np.float64], images: int) -> Interval:
    """A 95% interval. Percentiles alone are too narrow on few images, as tests/interval_coverage.py shows.

    So each side is the longer of the percentile's and the standard error's, widened as Student's t widens it.
    """
    low, high = np.nanpercentile(resampled, (2.5, 97.5))
    student = 1 + (Z_95**2 + 1) / (4 * (images - 2))  # t over z, to within 1% from 10 images
    below, above = np.maximum([value - low, high - value], Z_95 * np.nanstd(resampled)) * student
    unbiased = math.sqrt(images / (images - 1))
    return float(value - below * unbiased), float(value + above * unbiased)


def resampled_ap(tables: Tables, weights: Weights) -> NDArray[np.float64]:
    """The AP of each resample; NaN for one without objects."""
    by_class: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for entry in evaluator_for(tables, tables.numbers).eval_imgs:
        if entry and entry["aRng"][0] == 0 and entry["aRng"][1] >= 1e10:
            by_class[entry["category_id"]].append(entry)
    total, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for entries in by_class.values():
        objects = weights[:, [entry["image_id"] for entry in entries]] @ [
            entry["gtIgnore"].count(False) for entry in entries
        ]
        if objects.any():
            total += _class_ap(entries, weights, objects)
            classes += objects > 0
    return np.asarray(total / np.where(classes, classes, np.nan))


def _class_ap(entries: list[dict[str, Any]], weights: Weights, objects: NDArray[Any]) -> NDArray[np.float64]:
    order = np.argsort([-score for entry in entries for score in entry["dtScores"]], kind="stable")
    images = np.array([entry["image_id"] for entry in entries for _ in entry["dtScores"]], int)[order]
    matched, ignored = (
        np.hstack([np.array(entry[key], bool).reshape(10, -1) for entry in entries])[:, order]
        for key in ("dtMatched", "dtIgnore")
    )
    total, step = np.zeros(len(weights)), max(1, _CELLS // max(1, len(images)))
    for rows in (slice(start, start + step) for start in range(0, len(weights), step)):
        for hit, counted in zip(matched, ~ignored, strict=True):  # one IoU threshold each
            drawn = weights[rows][:, images[counted]]
            seen, right = drawn.cumsum(axis=1)[:, hit[counted]], drawn[:, hit[counted]].cumsum(axis=1)
            precision = np.maximum.accumulate((right / np.maximum(seen, 1))[:, ::-1], axis=1)[:, ::-1]
            # How many of the 101 recall levels have been reached at each right detection.
            reached = np.searchsorted(np.linspace(0, 1, 101), right / np.maximum(objects[rows, None], 1), "right")
            total[rows] += (np.diff(reached * (right > 0), prepend=0) * precision).sum(axis=1) / 101 / len(matched)
    return total
