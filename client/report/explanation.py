"""What a run's page shows of its mistakes: pictures, and counts at each threshold of the slider."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dalidet.client.metrics.mistakes import FALSE_KINDS, BoxKind, confused_scores, suspects
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import Floats, Found, Integers, Tables, Truth, rows_by_value
from dalidet.client.report.cases import Cases, worst_cases
from dalidet.client.report.figures import LEVELS, Figure, Gallery, Mark, Panel, level_of
from dalidet.client.runs.records import Place
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.thresholds import CONFIDENT

CONFUSIONS_SHOWN = 8

_SUSPECTS_SHOWN = 8


def places_to_picture(summary: Summary) -> list[Place]:
    answered = np.flatnonzero([record.error is None for record in summary.records])
    images = _cases(summary, answered).images | set(_doubted(summary, answered))
    return [summary.records[image].place for image in images]


def galleries_of(summary: Summary, pictures: Mapping[Place, Thumbnail]) -> dict[str, Gallery]:
    """Of the worst images among those that there are `pictures` of."""
    records, judged = summary.records, bool(summary.metrics.thresholds)
    pictured = np.flatnonzero([record.place in pictures and record.error is None for record in records])
    if not len(pictured):
        return {}

    def figure(image: int, marks: list[Mark]) -> Figure:
        return Figure(records[image].name, [Panel(pictures[records[image].place], marks)])

    galleries = {
        "cases": _cases(summary, pictured).gallery(
            "Worst images" if judged else "First images",
            lambda image, classes: figure(image, marks_of(summary, image, classes)),
            follows_slider=True,
        )
    }
    if doubted := _doubted(summary, pictured):
        least = max(summary.min_score, CONFIDENT)
        count = len(suspects(summary.tables, summary.analysis, least))
        galleries["suspects"] = Gallery(
            "Possibly missing labels",
            [figure(image, _doubts_in(summary, image, least)) for image in doubted],
            f"Boxes that score {least:g} or more where nothing is labelled: {count:,}. These are the most confident.",
        )
    return galleries


def marks_of(summary: Summary, image: int, classes: set[int]) -> list[Mark]:
    """In the order in which they matter: what the first threshold shows of `classes`, then of others, then the rest."""
    tables, analysis = summary.tables, summary.analysis
    truth, found, is_object, ranked = tables.truth, tables.found, tables.objects, []
    for row in truth.rows_of(image):
        score = float(analysis.found_at[row])
        mark = mark_of(tables, truth, row, "label" if is_object[row] else "crowd", score)
        ranked.append(((False, truth.categories[row] not in classes, score - 1), mark))
    for row in found.rows_of(image):
        number, score, kind = int(found.categories[row]), float(found.scores[row]), BoxKind(analysis.kinds[row])
        labelled = int(truth.categories[analysis.about[row]]) if kind is BoxKind.WRONG_CLASS else number
        style = kind.name.lower() if summary.metrics.thresholds else "detection"
        remark = f"labelled {tables.categories[labelled]}" if labelled != number else ""
        if kind is not BoxKind.UNSCORED:
            rank = score < summary.min_score, classes.isdisjoint((number, labelled)), -score
            ranked.append((rank, mark_of(tables, found, row, style, score, remark)))
    return [mark for _, mark in sorted(ranked, key=lambda pair: pair[0])]


def mark_of(tables: Tables, boxes: Truth | Found, row: int, kind: str, score: float, remark: str = "") -> Mark:
    name, box = tables.categories[boxes.categories[row]], boxes.boxes_xywh[row].tolist()
    return Mark(kind, name, box, float(score), remark, tables.shape_of(boxes, row))


def counts_of(summary: Summary) -> dict[str, Any]:
    """Each list has the boxes whose scores lie at each of `LEVELS`, up to the last that has any."""
    tables, kinds = summary.tables, summary.analysis.kinds
    scores, right, false = tables.found.scores, summary.analysis.right, summary.analysis.false
    by_class = {entry.id: {"objects": entry.objects, "right": [], "false": []} for entry in summary.scores.per_class}
    for name, chosen in (("right", right), ("false", false)):
        for number, rows in rows_by_value(tables.found.categories, np.flatnonzero(chosen)).items():
            if number in by_class:
                by_class[number][name] = _histogram(scores[rows])
    return {
        "images": tables.images,
        "objects": int(tables.objects.sum()),
        "right": _histogram(scores[right]),
        "false": _histogram(scores[false]),
        "kinds": {kind.name.lower(): _histogram(scores[kinds == kind]) for kind in FALSE_KINDS},
        "classes": by_class,
        "confusions": _confusions(summary),
        "confusionsShown": CONFUSIONS_SHOWN,
    }


def _confusions(summary: Summary) -> list[tuple[str, str, list[int]]]:
    """The pairs that are among the most frequent at any threshold."""
    scores, names = confused_scores(summary.tables, summary.analysis), summary.tables.categories
    if not scores:
        return []
    pairs, levels = list(scores), level_of(np.concatenate(list(scores.values())))
    owners = np.repeat(np.arange(len(pairs)), [len(some) for some in scores.values()])
    counts = (np.bincount(owners[levels >= level]) for level in range(len(LEVELS)))
    shown = {int(index) for each in counts for index in np.argsort(-each, kind="stable")[:CONFUSIONS_SHOWN]}
    return [(names[pairs[one][0]], names[pairs[one][1]], _histogram(scores[pairs[one]])) for one in sorted(shown)]


def _histogram(scores: Floats) -> list[int]:
    return list(np.bincount(level_of(scores[scores >= 0])).tolist())


def _cases(summary: Summary, among: Integers) -> Cases:
    """By missed objects plus false boxes."""
    tables, analysis, least = summary.tables, summary.analysis, summary.min_score
    objects = tables.truth[tables.objects]
    false = tables.found[analysis.false & (tables.found.scores >= least)]
    false = false[np.isin(false.categories, objects.categories)]
    return worst_cases(
        np.concatenate([objects.images, false.images]),
        np.concatenate([objects.categories, false.categories]),
        np.concatenate([analysis.found_at[tables.objects] < least, np.ones(len(false))]),
        among,
    )


def _doubted(summary: Summary, among: Integers) -> list[int]:
    if not summary.metrics.thresholds:
        return []
    images = summary.tables.found.images[suspects(summary.tables, summary.analysis, summary.min_score)]
    return list(dict.fromkeys(images[np.isin(images, among)].tolist()))[:_SUSPECTS_SHOWN]


def _doubts_in(summary: Summary, image: int, least: float) -> list[Mark]:
    marks = marks_of(summary, image, set())
    doubts = [one for one in marks if one.kind == "background" and (one.score or 0) >= least]
    return doubts + [one._replace(kind="known", score=None) for one in marks if one.kind in ("label", "crowd")]
