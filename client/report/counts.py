"""What a run's page counts at each threshold of its slider, and which boxes stand behind each count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dalidet.client.metrics.mistakes import FALSE_KINDS, BoxKind
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import Floats, Found, Integers, Truth, rows_by_value
from dalidet.client.report.figures import LEVELS, level_of

CONFUSIONS_SHOWN = 8

_MATRIX_CLASSES = 12


@dataclass(frozen=True, eq=False)
class Group:
    """Detections, which count while the threshold keeps them, or objects, which count once it drops their detection."""

    boxes: Truth | Found
    all_scores: Floats  # of each of `boxes`; for an object, that of its detection, or -1
    rows: Integers

    def at(self, min_score: float) -> Integers:
        """The rows that count, those with the highest scores first."""
        rows = self.rows[(self.all_scores[self.rows] >= min_score) != isinstance(self.boxes, Truth)]
        return np.asarray(rows[np.argsort(-self.all_scores[rows], kind="stable")])

    def counts(self, levels: Floats) -> list[int]:
        """The count at each level, without the zeros at the end."""
        dropped = np.bincount(level_of(self.all_scores[self.rows], levels) + 1, minlength=len(levels)).cumsum()
        counts = dropped[: len(levels)] if isinstance(self.boxes, Truth) else len(self.rows) - dropped[: len(levels)]
        return list(np.trim_zeros(counts, "b").tolist())


@dataclass(frozen=True)
class Matrix:
    """Rows are labels and columns are detections. After `names` come all other classes, and then no partner at all."""

    names: list[str]
    cells: list[list[Group]]


def shipped_threshold(summary: Summary) -> float:
    """The `min_score` of `thresholds.json` or, where none is written, the threshold of `mistakes`."""
    chosen = summary.metrics.thresholds
    point = chosen.overall.for_goal(chosen.goal) if chosen else None
    return point.min_score if point else summary.min_score


def levels_of(summary: Summary) -> Floats:
    """The slider's stops: each hundredth, and the thresholds that the results name."""
    return np.union1d(LEVELS, [shipped_threshold(summary), summary.min_score])


def counts_of(summary: Summary) -> dict[str, Any]:
    tables, analysis, levels = summary.tables, summary.analysis, levels_of(summary)
    by_class = {entry.id: {"objects": entry.objects, "right": [], "false": []} for entry in summary.scores.per_class}
    right, false = (_detections(summary, np.flatnonzero(chosen)) for chosen in (analysis.right, analysis.false))
    for name, group in (("right", right), ("false", false)):
        for number, rows in rows_by_value(tables.found.categories, group.rows).items():
            if number in by_class:
                by_class[number][name] = _detections(summary, rows).counts(levels)
    matrix = matrix_of(summary)
    return {
        "images": tables.images,
        "objects": int(tables.objects.sum()),
        "right": right.counts(levels),
        "false": false.counts(levels),
        "kinds": {kind: group.counts(levels) for kind, group in kinds_of(summary).items()},
        "classes": by_class,
        "confusions": [(*pair, group.counts(levels)) for pair, group in confusions_of(summary, levels).items()],
        "confusionsShown": CONFUSIONS_SHOWN,
        "matrixNames": matrix.names,
        "matrix": [[cell.counts(levels) for cell in row] for row in matrix.cells],
    }


def kinds_of(summary: Summary) -> dict[str, Group]:
    tables, analysis = summary.tables, summary.analysis
    false = {kind.name.lower(): _detections(summary, np.flatnonzero(analysis.kinds == kind)) for kind in FALSE_KINDS}
    return false | {"missed": Group(tables.truth, analysis.found_at, np.flatnonzero(tables.objects))}


def confusions_of(
    summary: Summary, thresholds: Sequence[float] | Floats, most: int = CONFUSIONS_SHOWN
) -> dict[tuple[str, str], Group]:
    """The (labelled, detected) names among the `most` frequent at any threshold, in the order of their ids."""
    tables, taken_by = summary.tables, summary.analysis.taken_by
    labels = np.flatnonzero(taken_by >= 0)
    labels = labels[tables.truth.categories[labels] != tables.found.categories[taken_by[labels]]]
    rows = taken_by[labels]
    ids = np.column_stack([tables.truth.categories[labels], tables.found.categories[rows]])
    pairs, pair_of = np.unique(ids, axis=0, return_inverse=True)
    pair_of, shown = pair_of.ravel(), set[int]()
    for threshold in thresholds:
        counts = np.bincount(pair_of[tables.found.scores[rows] >= threshold])
        shown.update(np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))].tolist())
    names = tables.categories
    return {
        (names[pairs[one, 0]], names[pairs[one, 1]]): _detections(summary, rows[pair_of == one])
        for one in sorted(shown)
    }


def matrix_of(summary: Summary) -> Matrix:
    """As in `confusions` of `metrics.json`, each label takes the best detection that fits it, of any class."""
    tables, taken_by, names = summary.tables, summary.analysis.taken_by, _matrix_names(summary)
    others, nothing = len(names), len(names) + 1

    def places(categories: Integers) -> Any:
        each = np.full(len(categories), others, np.int8)
        for number, name in tables.categories.items():
            if name in names:
                each[categories == number] = names.index(name)
        return each

    label_place, column = places(tables.truth.categories), places(tables.found.categories)
    taken = np.flatnonzero(taken_by >= 0)
    row = np.where(summary.analysis.kinds >= BoxKind.RIGHT, np.int8(nothing), np.int8(-1))
    row[taken_by[taken]] = label_place[taken]
    taken_at, cells = _taken_scores(summary), []
    for place in range(nothing + 1):
        rows = np.flatnonzero(row == place)
        untaken = Group(tables.truth, taken_at, np.flatnonzero(tables.objects & (label_place == place)))
        cells.append([*(_detections(summary, rows[column[rows] == one]) for one in range(nothing)), untaken])
    return Matrix(names, cells)


def _taken_scores(summary: Summary) -> Floats:
    """For each label, the score of the detection that it takes in the matrix, or -1."""
    taken_by = summary.analysis.taken_by
    scores = np.full(len(taken_by), -1.0)
    scores[taken_by >= 0] = summary.tables.found.scores[taken_by[taken_by >= 0]]
    return scores


def _matrix_names(summary: Summary) -> list[str]:
    """The classes of the most frequent confusions, and then those with the most objects."""
    least = shipped_threshold(summary)
    confusions = confusions_of(summary, [least], _MATRIX_CLASSES**2)
    frequent = Counter({pair: len(group.at(least)) for pair, group in confusions.items()}).most_common()
    largest = sorted(summary.scores.per_class, key=lambda entry: -entry.objects)
    names = [*(name for pair, _ in frequent for name in pair), *(entry.name for entry in largest)]
    return list(dict.fromkeys(names))[:_MATRIX_CLASSES]


def _detections(summary: Summary, rows: Integers) -> Group:
    return Group(summary.tables.found, summary.tables.found.scores, rows)
