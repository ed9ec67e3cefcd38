"""What kind of mistake each box is, and what each kind costs. The kinds are TIDE's (Bolya et al., 2020)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import fmean

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import match_boxes
from dalidet.client.metrics.matching import match
from dalidet.client.metrics.measures import BOXES
from dalidet.client.metrics.tables import Flags, Floats, Integers, Tables, rows_by_value
from dalidet.client.runs.records import Record
from dalidet.thresholds import CONFIDENT

FITS, TOUCHES = 0.5, 0.1  # of the tables' overlap

_LISTED = 100  # confusions, and possible missing labels


class BoxKind(IntEnum):
    UNSCORED = 0  # beyond the rules' limit, or of a class that its image was not checked for
    IGNORED = 1  # in a crowd, or beyond the labels of a partly labelled class
    RIGHT = 2
    WRONG_CLASS = 3
    POOR_BOX = 4
    WRONG_CLASS_AND_BOX = 5
    DUPLICATE = 6
    BACKGROUND = 7


FALSE_KINDS = [kind for kind in BoxKind if kind > BoxKind.RIGHT]


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """A run's boxes, judged at an IoU of 0.5. A detection's kind is the same at any threshold that keeps it."""

    kinds: NDArray[np.int8]  # of each detection
    about: NDArray[np.int32]  # the label that a wrong class or a poor box is about, else -1
    found_at: Floats  # the score of the detection that finds each label, or -1
    found_by: Integers  # that detection, or -1
    # With classes disregarded, each label takes the best detection that fits it, as in a confusion matrix:
    taken_by: Integers  # that detection, or -1

    @property
    def right(self) -> Flags:
        return np.asarray(self.kinds == BoxKind.RIGHT)

    @property
    def false(self) -> Flags:
        return np.asarray(self.kinds > BoxKind.RIGHT)


@dataclass(frozen=True)
class Confusion:
    labelled: str
    detected: str
    count: int


@dataclass(frozen=True)
class Suspect:
    sample: str
    class_name: str
    score: float
    box_xyxy: list[float]


@dataclass(frozen=True)
class Mistakes:
    ap50_lost: dict[str, float]  # by kind, over all thresholds
    min_score: float  # at which the rest is counted
    counts: dict[str, int]  # of false boxes by kind, and of the objects not found
    confusions: list[Confusion]
    possible_missing_labels: list[Suspect]


def explain(tables: Tables, analysis: ErrorAnalysis, min_score: float, records: Sequence[Record]) -> Mistakes:
    by_kind = np.bincount(analysis.kinds[tables.found.scores >= min_score], minlength=len(BoxKind)).tolist()
    counts = {kind.name.lower(): by_kind[kind] for kind in FALSE_KINDS}
    counts["missed"] = int(tables.objects.sum()) - by_kind[BoxKind.RIGHT]
    doubted = tables.found[suspects(tables, analysis, min_score)[:_LISTED]]
    rows = zip(doubted.images, doubted.categories, doubted.scores, doubted.boxes_xyxy, strict=True)
    listed = [
        Suspect(records[image].name, tables.categories[number], float(score), box.round(2).tolist())
        for image, number, score, box in rows
    ]
    confused = confusions(tables, analysis, min_score)[:_LISTED]
    return Mistakes(ap50_lost(tables, analysis), min_score, counts, confused, listed)


def analyse_errors(tables: Tables) -> ErrorAnalysis:
    truth, found, matches = tables.truth, tables.found, match(tables, ious=1)
    kinds = tables.scored().astype(np.int8)
    kinds[matches.counted[0]], kinds[matches.right[0]] = BoxKind.BACKGROUND, BoxKind.RIGHT
    found_by, taken_by = np.full((2, len(truth)), -1)
    analysis = ErrorAnalysis(kinds, np.full(len(found), -1, np.int32), np.full(len(truth), -1.0), found_by, taken_by)
    found_by[matches.partners[matches.right[0]]] = np.flatnonzero(matches.right[0])
    analysis.found_at[matches.partners[matches.right[0]]] = found.scores[matches.right[0]]
    for labels, rows in zip(truth.spans(tables.images), found.spans(tables.images), strict=True):
        objects = labels.start + np.flatnonzero(matches.objects[labels])
        scored = rows.start + np.flatnonzero(kinds[rows])
        if len(objects) and len(scored):
            _analyse_image(tables, analysis, objects, scored[np.argsort(-found.scores[scored], kind="stable")])
    return analysis


def _analyse_image(tables: Tables, analysis: ErrorAnalysis, objects: Integers, rows: Integers) -> None:
    """Fills in `analysis`, where every false detection starts as background. `rows` are best first."""
    truth, found = tables.truth, tables.found
    matches = match_boxes(rows, objects, measure=tables.overlap, least=FITS)
    fit, partners = matches.overlap, matches.partners()
    analysis.taken_by[objects[partners[partners >= 0]]] = rows[partners >= 0]
    if tables.measure is not BOXES:  # a bad shape in a box that touches a label is a mistake about that label
        fit = np.maximum(fit, tables.by_boxes().overlap(rows, objects).clip(max=(TOUCHES + FITS) / 2))

    astray = (analysis.kinds[rows] == BoxKind.BACKGROUND) & (fit.max(axis=1) >= TOUCHES)
    rows, fit = rows[astray], fit[astray]
    own = fit * (found.categories[rows, None] == truth.categories[objects])
    other = fit - own
    best_own, best_other = own.max(axis=1), other.max(axis=1)
    for kind, holds, about in (  # a later line overrules an earlier one
        (BoxKind.WRONG_CLASS_AND_BOX, best_other > TOUCHES, None),
        (BoxKind.DUPLICATE, best_own >= FITS, None),
        (BoxKind.WRONG_CLASS, best_other >= FITS, other),
        (BoxKind.POOR_BOX, (best_own >= TOUCHES) & (best_own <= FITS), own),
    ):
        analysis.kinds[rows[holds]] = kind
        if about is not None:
            analysis.about[rows[holds]] = objects[about[holds].argmax(axis=1)]


def ap50_lost(tables: Tables, analysis: ErrorAnalysis) -> dict[str, float]:
    """What AP50 would gain if one kind of mistake alone were put right.

    The best wrong class or poor box on an object that is not found then finds it, and other false boxes vanish.
    A missed object is one that no detection is about, at any score; it would leave the count of objects.
    """
    truth, found, kinds = tables.truth, tables.found, analysis.kinds
    unfound = tables.objects & (analysis.found_at < 0)
    near = np.flatnonzero(analysis.about >= 0)
    near = near[unfound[analysis.about[near]]]
    near = near[np.argsort(-found.scores[near], kind="stable")]
    covered, first = np.unique(analysis.about[near], return_index=True)
    menders = {number: near[first[rows]] for number, rows in rows_by_value(truth.categories[covered]).items()}
    unfound[covered] = False
    objects, missed = (Counter(truth.categories[chosen].tolist()) for chosen in (tables.objects, unfound))
    detections, none = rows_by_value(found.categories, np.flatnonzero(kinds >= BoxKind.RIGHT)), near[:0]

    def class_ap50(number: int, count: int, without: BoxKind | None = None) -> float:
        rows, mended = detections.get(number, none), menders.get(number, none)
        if without:
            rows = np.union1d(rows[kinds[rows] != without], mended[kinds[mended] == without])
        right = (kinds[rows] == BoxKind.RIGHT) | (kinds[rows] == (without or BoxKind.RIGHT))
        return float(hotcoco.metrics.average_precision(found.scores[rows], right, count))

    def ap50(counts: Counter[int], without: BoxKind | None = None) -> float:
        return fmean([class_ap50(number, count, without) for number, count in counts.items()] or [1.0])

    now = ap50(objects)
    mended = {kind.name.lower(): ap50(objects, kind) for kind in FALSE_KINDS} | {"missed": ap50(objects - missed)}
    return {name: max(0.0, value - now) for name, value in mended.items()}


def confused_scores(tables: Tables, analysis: ErrorAnalysis) -> dict[tuple[int, int], Floats]:
    """For each labelled category and another that it was taken for, the scores of those detections."""
    labels = np.flatnonzero(analysis.taken_by >= 0)
    labels = labels[tables.truth.categories[labels] != tables.found.categories[analysis.taken_by[labels]]]
    labelled, takers = tables.truth.categories[labels], tables.found[analysis.taken_by[labels]]
    pairs, which = np.unique(np.column_stack([labelled, takers.categories]), axis=0, return_inverse=True)
    return {tuple(pairs[pair].tolist()): takers.scores[rows] for pair, rows in rows_by_value(which.ravel()).items()}


def confusions(tables: Tables, analysis: ErrorAnalysis, min_score: float) -> list[Confusion]:
    """The most frequent first."""
    every = (
        Confusion(tables.categories[labelled], tables.categories[detected], int((scores >= min_score).sum()))
        for (labelled, detected), scores in confused_scores(tables, analysis).items()
    )
    return sorted((one for one in every if one.count), key=lambda one: -one.count)


def suspects(tables: Tables, analysis: ErrorAnalysis, min_score: float) -> Integers:
    """The detections that may be missing labels: confident, and where no label is. The best first."""
    rows = np.flatnonzero((analysis.kinds == BoxKind.BACKGROUND) & (tables.found.scores >= max(min_score, CONFIDENT)))
    return rows[np.argsort(-tables.found.scores[rows], kind="stable")]
