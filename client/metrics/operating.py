"""Precision and recall against the threshold, and the thresholds to ship."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from dalidet.client.metrics.mistakes import BoxKind, ErrorAnalysis
from dalidet.client.metrics.tables import Integers, Tables, rows_by_value
from dalidet.client.metrics.verdicts.judgement import Z_95, share_interval
from dalidet.errors import InputError

MIN_OBJECTS = 30  # a threshold that is fitted to fewer follows their luck

_CURVE = np.arange(1, 20) / 20


@dataclass(frozen=True)
class Goal:
    """At most one is set; with neither, it is the best F1."""

    precision: float | None = None
    recall: float | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.recall is not None:
            raise InputError("one threshold meets one target: give --target-precision or --target-recall, not both")
        if self.share is not None and not 0 < self.share <= 1:
            raise InputError(f"--target-{self.measure} is above 0 and at most 1; 90% is 0.9, not {self.share:g}")

    @property
    def share(self) -> float | None:
        return self.recall if self.precision is None else self.precision

    @property
    def measure(self) -> str:
        return "recall" if self.precision is None else "precision"

    def safer(self, one: float, other: float) -> float:
        """Of two thresholds, the one that favours the goal's measure."""
        return min(one, other) if self.precision is None else max(one, other)

    def __str__(self) -> str:
        return "best F1" if self.share is None else f"{self.measure} {self.share:g}"


@dataclass(frozen=True)
class Rates:
    """At an IoU of 0.5, over the boxes of all the classes concerned. Without a box there is no precision."""

    precision: float | None
    recall: float
    f1: float
    false_per_image: float


@dataclass(frozen=True)
class Level(Rates):
    min_score: float


@dataclass(frozen=True)
class Point(Level):
    precision_interval: list[float]  # 95%
    recall_interval: list[float]


@dataclass(frozen=True)
class ThresholdChoice:
    """A point is None where no threshold gives it."""

    objects: int
    best_f1: Point | None
    target: Point | None  # reaches the goal on these samples, and costs the other measure least
    safe: Point | None  # the same, with the whole of its interval; those of the classes hold together

    def for_goal(self, goal: Goal) -> Point | None:
        """The one to ship. `target` is not, since it misses on other images half of the time."""
        return self.best_f1 if goal.share is None else self.safe


@dataclass(frozen=True)
class ClassChoice(ThresholdChoice):
    id: int
    name: str
    shipped: float | None  # its threshold in the file

    def is_safe(self, goal: Goal) -> bool:
        """Whether the file's threshold is its safe one, or a safer one."""
        if not self.safe or self.shipped is None:
            return False
        return goal.safer(self.shipped, self.safe.min_score) == self.shipped


@dataclass(frozen=True)
class Operating:
    goal: Goal
    overall: ThresholdChoice
    shipped: Rates | None  # with each class at its threshold in the file; None if there is no file
    curve: list[Level]
    per_class: list[ClassChoice]


def choose_thresholds(tables: Tables, analysis: ErrorAnalysis, goal: Goal) -> Operating:
    """A class with enough objects gets a threshold of its own. The others share one that is chosen on them together.

    A class without objects is left at the overall threshold. Together they must guarantee a target as well: if they do
    not, none is laxer than the overall threshold and, failing that too, that one serves every class.
    """
    counted, labelled = np.flatnonzero(analysis.kinds >= BoxKind.RIGHT), np.flatnonzero(tables.objects)
    detections = rows_by_value(tables.found.categories, counted)
    labels = rows_by_value(tables.truth.categories, labelled)

    def ranking_of(numbers: Iterable[int]) -> _Ranking:
        rows = ([counted[:0], *(one[number] for number in numbers if number in one)] for one in (labels, detections))
        return _Ranking(tables, analysis, *map(np.concatenate, rows))

    every = _Ranking(tables, analysis, labelled, counted)
    overall = every.choice(goal)
    curve = [Level(**vars(every.rates(every.above(at))), min_score=at) for at in _CURVE.tolist()]
    del every
    among = 1 + sum(len(rows) >= MIN_OBJECTS for rows in labels.values())  # thresholds that may be written
    choices = {number: ranking_of([number]).choice(goal, among) for number in labels}

    def result(shipped: dict[int, float], rates: Rates | None) -> Operating:
        per_class = [
            ClassChoice(**vars(choice), id=number, name=tables.categories[number], shipped=shipped.get(number))
            for number, choice in choices.items()
        ]
        return Operating(goal, overall, rates, curve, per_class)

    default = overall.for_goal(goal)
    if not default:
        return result({}, None)
    points = {number: one.for_goal(goal) for number, one in choices.items() if one.objects >= MIN_OBJECTS}
    own = {number: point.min_score for number, point in points.items() if point}
    rest = [number for number in labels if number not in own]
    pooled = ranking_of(rest).choice(goal, among) if own else overall
    shared = (pooled.for_goal(goal) if pooled.objects >= MIN_OBJECTS else None) or default
    by_class = own | dict.fromkeys(rest, shared.min_score)
    safer = {number: goal.safer(least, default.min_score) for number, least in by_class.items()}
    scores = tables.found.scores
    for shipped in (by_class, safer, dict.fromkeys(labels, default.min_score)):
        kept = [rows[scores[rows] >= shipped.get(number, default.min_score)] for number, rows in detections.items()]
        whole = _Ranking(tables, analysis, labelled, np.concatenate(kept))
        if goal.share is None or whole.guarantees(goal, whole.above(0)):
            break
    return result(shipped, whole.rates(whole.above(0)))


class _Ranking:
    """Some classes' detections, best first. A threshold keeps the first `count`."""

    def __init__(self, tables: Tables, analysis: ErrorAnalysis, labels: Integers, rows: Integers) -> None:
        self._tables, self._labels = tables, labels
        self._rows = rows[np.argsort(-tables.found.scores[rows])]
        self._scores = tables.found.scores[self._rows]
        self._right_at = np.flatnonzero(analysis.kinds[self._rows] == BoxKind.RIGHT)

    def above(self, min_score: Any) -> Any:
        return len(self._scores) - self._scores[::-1].searchsorted(min_score)

    def rates(self, count: int) -> Rates:
        count, right, objects = int(count), int(self._right_at.searchsorted(count)), len(self._labels)
        precision, false = right / count if count else None, (count - right) / self._tables.images
        return Rates(precision, right / objects, 2 * right / (count + objects), false)

    def guarantees(self, goal: Goal, count: int, among: int = 1) -> bool:
        """Whether all of the interval reaches the goal, as one of `among` intervals that hold together at 95%."""
        widening = (NormalDist().inv_cdf(1 - 0.025 / among) / Z_95) ** 2  # Wilson's z widens as fewer boxes would
        likeness = self._likeness(count)[goal.precision is None] * widening
        total = len(self._labels) if goal.precision is None else count
        low, _ = share_interval(self._right_at.searchsorted(count) / likeness, total / likeness)
        return bool(low >= goal.share)

    def choice(self, goal: Goal, among: int = 1) -> ThresholdChoice:
        objects = len(self._labels)
        if not len(self._right_at):
            return ThresholdChoice(objects, None, None, None)
        # Only a threshold that ends on a right detection, and whatever ties with it, can be the best for anything.
        counts = np.unique(self.above(self._scores[self._right_at]))
        right = self._right_at.searchsorted(counts)
        best = self._point(counts[np.argmax(right / (counts + objects))])
        if goal.share is None:
            return ThresholdChoice(objects, best, None, None)
        of_precision = goal.precision is not None
        totals, pick = (counts, -1) if of_precision else (np.full(len(counts), objects), 0)
        if not len(enough := counts[right / totals >= goal.share]):
            return ThresholdChoice(objects, best, None, None)
        likeness = self._likeness(enough[pick])[not of_precision]
        likely = counts[share_interval(right / likeness, totals / likeness)[0] >= goal.share]
        return ThresholdChoice(objects, best, self._point(enough[pick]), self._safe(likely, goal, among))

    def _safe(self, counts: Integers, goal: Goal, among: int) -> Point | None:
        """The first of these to clear the goal with its own interval, looking ever further from the target."""
        steps = np.unique(np.geomspace(1, len(counts), 40).round().astype(int)) - 1 if len(counts) else counts
        for count in (counts[::-1] if goal.precision else counts)[steps]:
            if self.guarantees(goal, count, among):
                return self._point(count)
        return None

    def _point(self, count: int) -> Point:
        right, below = self._right_at.searchsorted(count), self._scores[count] if count < len(self._scores) else -1.0
        precision, recall = (
            [float(end) for end in share_interval(right / likeness, total / likeness)]
            for likeness, total in zip(self._likeness(count), (count, len(self._labels)), strict=True)
        )
        min_score = shortest_between(float(below), float(self._scores[count - 1]))
        return Point(
            **vars(self.rates(count)), min_score=min_score, precision_interval=precision, recall_interval=recall
        )

    def _likeness(self, count: int) -> tuple[float, float]:
        """For precision and for recall, how many boxes are worth one: those of an image tend to fare alike."""
        images = self._tables.found.images[self._rows[:count]]
        right, kept, objects = (
            np.bincount(one, minlength=self._tables.images)
            for one in (images[self._right_at[self._right_at < count]], images, self._tables.truth.images[self._labels])
        )
        return _design_effect(right, kept), _design_effect(right, objects)


def _design_effect(hits: Integers, totals: Integers) -> float:
    """The variance of a share over images, divided by what independent boxes would give; at least 1."""
    share, images = hits.sum() / totals.sum(), np.count_nonzero(totals)
    if share in (0, 1) or images == 1:  # nothing shows how alike they are, so an image counts as one box
        return float(totals.sum() / images)
    spread = ((hits - share * totals) ** 2).sum() * images / (images - 1)
    return max(1.0, float(spread / (totals.sum() * share * (1 - share))))


def shortest_between(below: float, score: float) -> float:
    """A threshold that keeps `score` and not `below`, in as few digits as will do, but at least two."""
    shortened = (math.floor(score * 10**digits) / 10**digits for digits in range(2, 8))
    return next((one for one in shortened if below < one <= score), score)
