"""The AP on many resamplings of the images, from one matching."""

import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from dalidet.client.metrics.matching import match
from dalidet.client.metrics.tables import Flags, Floats, Integers, Tables, rows_by_value
from dalidet.client.metrics.verdicts.judgement import Interval

Weights = NDArray[np.int32]  # (resamples, images): how often each image is drawn

_RESAMPLES = 1000
_MANY_IMAGES, _RESAMPLES_OF_MANY = 5000, 200  # which leaves an interval's width uncertain by 5%
_UNSEEN_IMAGES = 3.7  # a fault that would strike so many on average strikes none in 2.5% of draws
_CELLS = 1 << 22  # of one working array
_RECALL_LEVELS = np.linspace(0, 1, 101)


def draw_weights(images: int) -> Weights:
    """Seeded, so that a verdict can be repeated."""
    resamples = _RESAMPLES if images <= _MANY_IMAGES else _RESAMPLES_OF_MANY
    return np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), resamples).astype(np.int32)


def unseen_loss(ap: float, images: int) -> float:
    """The AP that a fault could cost which ruins whole images, and happens to have spared all of these."""
    return ap * min(1, _UNSEEN_IMAGES / images)


def interval_around(value: float, resampled: Floats, images: int, *, among: int = 1, unseen: float = 0.0) -> Interval:
    """A 95% interval, or one of `among` intervals that hold together at 95%.

    Percentiles alone are too narrow on few images, as interval_coverage.py shows. So each side is the longer of
    the percentile's and the standard error's, widened as Student's t widens it. Resampling cannot show what the
    images do not hold, so the lower side takes `unseen` as a second, independent error.
    """
    low, high = np.nanpercentile(resampled, (2.5, 97.5))
    z = NormalDist().inv_cdf(0.975)
    errors = np.maximum([(value - low) / z, (high - value) / z], np.nanstd(resampled))
    below, above = errors * student_t(1 - 0.025 / among, images - 1) * math.sqrt(images / (images - 1))
    return value - math.hypot(below, unseen), float(value + above)


def student_t(share: float, freedom: int) -> float:
    """The quantile, to within 3% from 4 degrees of freedom."""
    z = NormalDist().inv_cdf(share)
    return math.sqrt(freedom * math.expm1(z**2 * (freedom - 1.5) / (freedom - 1) ** 2))


def resampled_ap(tables: Tables, weights: Weights, size: str = "all") -> Floats:
    """The AP of each resample; NaN for one without objects."""
    return mean_of_classes(resampled_by_class(tables, weights, size).values(), len(weights))


def mean_of_classes(classes: Iterable[Floats], resamples: int) -> Floats:
    each = np.reshape(list(classes), (-1, resamples))
    counts = np.isfinite(each).sum(axis=0)
    return np.asarray(np.nansum(each, axis=0) / np.where(counts, counts, np.nan))


def resampled_by_class(tables: Tables, weights: Weights, size: str = "all") -> dict[int, Floats]:
    """Of each class that has objects; NaN for a resample that holds none of them."""
    matches, truth, found, by_image = match(tables, size=size), tables.truth, tables.found, weights.T.copy()
    detections, aps = rows_by_value(found.categories, np.flatnonzero(matches.counted.any(axis=0))), {}
    for number, labels in rows_by_value(truth.categories, np.flatnonzero(matches.objects)).items():
        rows = detections.get(number, labels[:0])
        rows = rows[np.argsort(-found.scores[rows], kind="stable")]
        rows = rows[: np.flatnonzero(matches.right[:, rows].any(axis=0)).max(initial=-1) + 1]  # the rest adds nothing
        ranking = found.images[rows], matches.right[:, rows], matches.counted[:, rows]
        step = max(1, _CELLS // max(len(rows), len(labels)))
        chunks = (by_image[:, start : start + step] for start in range(0, len(weights), step))
        aps[number] = np.concatenate([_class_ap(chunk, truth.images[labels], *ranking) for chunk in chunks])
    return aps


def _class_ap(by_image: Weights, objects_in: Integers, images: Integers, right: Flags, counted: Flags) -> Floats:
    """`by_image` is (images, resamples). The last three describe the class's detections, best first."""
    objects, drawn = by_image[objects_in].sum(axis=0), by_image[images]
    every, total = drawn.cumsum(axis=0, dtype=np.int32), np.zeros(len(objects))
    for hits, ignored in zip(map(np.flatnonzero, right), map(np.flatnonzero, ~counted), strict=True):  # each IoU
        passed_over = np.vstack([np.zeros_like(objects), drawn[ignored].cumsum(axis=0)])
        seen, found = every[hits] - passed_over[ignored.searchsorted(hits)], drawn[hits].cumsum(axis=0)
        precision = np.maximum.accumulate((found / np.maximum(seen, 1))[::-1])[::-1]
        # How many of the recall levels have been reached at each right detection.
        reached = _RECALL_LEVELS.searchsorted((found / np.maximum(objects, 1)).T, "right").T * (found > 0)
        total += (np.diff(reached, axis=0, prepend=0) * precision).sum(axis=0)
    return np.where(objects > 0, total / len(_RECALL_LEVELS) / len(right), np.nan)
