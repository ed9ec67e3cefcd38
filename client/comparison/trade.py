"""Objects found against false boxes, for two models at thresholds that can be compared.

Two models' scores do not mean the same, and a lower threshold buys either one more objects with more false boxes. So
the base stands at the threshold of its best F1, and the new model is set to match it in one of the two counts.
"""

from dataclasses import dataclass

import numpy as np

from dalidet.client.metrics.mistakes import ErrorAnalysis
from dalidet.client.metrics.operating import Goal, choose_thresholds, shortest_between
from dalidet.client.metrics.summary import working_threshold
from dalidet.client.metrics.tables import Tables

_CURVE_POINTS = 60
_CURVE_REACH = 2.5  # times the most false boxes at any of the compared thresholds
_CURVE_FALSE_BOXES = 10  # its least reach


@dataclass(frozen=True)
class Counts:
    """What one model gives from one threshold up, at an overlap of 0.5."""

    min_score: float
    found: int  # labelled objects
    false_boxes: int


@dataclass(frozen=True)
class Trade:
    objects: int
    base: Counts  # at its best F1
    new_at_equal_false_boxes: Counts  # the lowest threshold that gives no more of them than `base` has
    new_at_equal_found: Counts | None  # the highest that finds as many objects; None if none does
    new_at_best_f1: Counts
    # Between `base` and `new_at_equal_false_boxes`, the objects that only one of them finds:
    lost: int
    gained: int
    base_curve: list[Counts]
    new_curve: list[Counts]


def measure_trade(tables: tuple[Tables, Tables], analyses: tuple[ErrorAnalysis, ErrorAnalysis]) -> Trade:
    """Each pair has the base first. Both have the same labels."""
    before, after = map(_Boxes, tables, analyses)
    base, new_best = before.at_best_f1(), after.at_best_f1()
    matched, as_many = after.within(base.false_boxes), after.finding(base.found)
    base_finds, new_finds = analyses[0].found_at >= base.min_score, analyses[1].found_at >= matched.min_score
    reach = max(_CURVE_FALSE_BOXES, round(_CURVE_REACH * max(base.false_boxes, new_best.false_boxes)))
    return Trade(
        objects=int(tables[0].objects.sum()),
        base=base,
        new_at_equal_false_boxes=matched,
        new_at_equal_found=as_many,
        new_at_best_f1=new_best,
        lost=int((base_finds & ~new_finds).sum()),
        gained=int((new_finds & ~base_finds).sum()),
        base_curve=before.curve(reach, through=base),
        new_curve=after.curve(reach, through=matched),
    )


class _Boxes:
    """The scores of one model's right and false boxes, each in rising order."""

    def __init__(self, tables: Tables, analysis: ErrorAnalysis) -> None:
        self._tables, self._analysis = tables, analysis
        self._right, self._false = (np.sort(tables.found.scores[one]) for one in (analysis.right, analysis.false))
        self._scores = np.union1d(self._right, self._false)

    def at_best_f1(self) -> Counts:
        return self._at(working_threshold(choose_thresholds(self._tables, self._analysis, Goal())))

    def within(self, false_boxes: int) -> Counts:
        return self._above(float(self._false[-false_boxes - 1]) if false_boxes < len(self._false) else -1.0)

    def finding(self, objects: int) -> Counts | None:
        if not 0 < objects <= len(self._right):
            return None
        return self._above(float(self._scores[self._scores < self._right[-objects]].max(initial=-1)))

    def curve(self, most_false_boxes: int, *, through: Counts) -> list[Counts]:
        counts = np.unique(np.linspace(0, 1, _CURVE_POINTS) ** 2 * most_false_boxes // 1).astype(int).tolist()
        return sorted({through, *map(self.within, counts)}, key=lambda one: -one.min_score)

    def _above(self, score: float) -> Counts:
        """With every box that scores more than `score`."""
        kept = self._scores[self._scores.searchsorted(score, "right") :]
        return self._at(shortest_between(score, float(kept[0]) if len(kept) else max(1.0, score + 0.01)))

    def _at(self, min_score: float) -> Counts:
        return Counts(min_score, *(int(len(one) - one.searchsorted(min_score)) for one in (self._right, self._false)))
