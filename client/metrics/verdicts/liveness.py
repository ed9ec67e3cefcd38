"""Whether a detector finds anything at all. Agreement with a reference cannot say, since both may be dead."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dalidet.boxes import match_boxes
from dalidet.client.metrics.tables import Flags, Found, Tables, Truth
from dalidet.client.metrics.verdicts.judgement import Decision, share_interval
from dalidet.client.metrics.verdicts.reading import Orientation, shape_of
from dalidet.client.runs.records import Record

FAINT = 0.05  # a score below this is no detection

_NEXT_TO_NOTHING = 0.05  # of the objects
_WEAK = 0.2  # a model that might find this share is weak, not dead
_ALIVE_AP50 = 0.1  # one crowded class can sink the share of a model that finds the others
_MIN_IMAGES = 5  # the objects of one image are often missed together
_MIN_GUESSES = 10


@dataclass(frozen=True)
class Liveness:
    """How many of the labelled objects the served model finds, at any score."""

    found: int
    objects: int
    outcome: Decision
    shape: Orientation | None = None  # of the pictures, if these figures are not those of all


def judge_liveness(
    records: Sequence[Record], tables: Tables, sizes_hw: Sequence[tuple[int, int] | None], ap50: float | None
) -> Liveness | None:
    """Failed if the model finds next to nothing and the samples rule out that it is merely weak. None without objects.

    Objects are counted, since AP averages over classes and so is near 0 for a good model of one class in eighty.
    It also fails if that holds for the pictures of one shape, in classes that it finds in the others.
    """
    answered = np.array([record.error is None for record in records], bool)
    truth = tables.truth[~tables.truth.crowd & answered[tables.truth.images]]
    nameable = np.isin(truth.categories, list(tables.matched))
    if nameable.any():
        truth = truth[nameable]
    if not len(truth):
        return None
    each = map(_objects_found, truth.by_image(tables.images), tables.checked().by_image(tables.images))
    found = np.concatenate(list(each))
    whole = _judge(truth, found)
    if whole.outcome != "passed" and (ap50 or 0) < _ALIVE_AP50:
        return whole
    shapes = [shape_of(size_hw) if size_hw else None for size_hw in sizes_hw]
    for shape in filter(None, dict.fromkeys(shapes)):
        inside = np.array([one == shape for one in shapes])[truth.images]
        chosen = inside & np.isin(truth.categories, truth.categories[found & ~inside])
        if chosen.any() and (part := _judge(truth[chosen], found[chosen])).outcome == "failed":
            return replace(part, shape=shape)
    return replace(whole, outcome="passed")


def _judge(truth: Truth, is_found: Flags) -> Liveness:
    found = int(is_found.sum())
    if found >= _NEXT_TO_NOTHING * len(truth):
        return Liveness(found, len(truth), "passed")
    certain = len(np.unique(truth.images)) >= _MIN_IMAGES and share_interval(found, len(truth))[1] < _WEAK
    return Liveness(found, len(truth), "failed" if certain else "not settled")


def best_score(records: Sequence[Record]) -> float:
    return max((float(record.detections.scores.max(initial=0)) for record in records), default=0.0)


def _objects_found(truth: Truth, found: Found) -> Flags:
    """Only the best guesses count: among hundreds, some fit by chance."""
    best = found[: max(_MIN_GUESSES, 2 * len(truth))]
    matches = match_boxes(best.boxes_xyxy, truth.boxes_xyxy, allowed=best.categories[:, None] == truth.categories)
    return np.isin(np.arange(len(truth)), matches.partners())
