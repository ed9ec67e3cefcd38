"""The pictures that a run's page shows of its mistakes."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from dalidet.client.metrics.mistakes import FALSE_KINDS, BoxKind, suspects
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import Found, Integers, Tables, Truth
from dalidet.client.report.cases import Cases, worst_cases
from dalidet.client.report.counts import Group, confusions_of, kinds_of, matrix_of, shipped_threshold
from dalidet.client.report.figures import Figure, Gallery, Mark, Panel, Tally
from dalidet.client.runs.records import Place
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.thresholds import CONFIDENT

_SUSPECTS_SHOWN = 8
_CROPS_OF_A_KIND, _CROPS_OF_A_CONFUSION, _CROPS_OF_A_CELL = 12, 4, 1  # at least, where there are as many
_JUDGED = (
    Tally("right", ["right"]),
    Tally("missed", ["missed"]),
    Tally("false", [kind.name.lower() for kind in FALSE_KINDS]),
)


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
            class_heading="Worst images of {name}",
            tallies=_JUDGED if judged else [Tally("detected", ["detection"])],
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
            tallies=[Tally("detected where nothing is labelled", ["background"])],
        )
    return galleries


def marks_of(summary: Summary, image: int, classes: set[int]) -> list[Mark]:
    """In the order in which they matter: what the first threshold shows of `classes`, then of others, then the rest."""
    tables, analysis = summary.tables, summary.analysis
    truth, found, is_object, ranked = tables.truth, tables.found, tables.objects, []
    least, takes = shipped_threshold(summary), dict[int, str]()
    for row in truth.rows_of(image):
        score = float(analysis.found_at[row])
        mark = mark_of(tables, truth, row, "label" if is_object[row] else "crowd", score)
        if (taker := int(analysis.taken_by[row])) >= 0:
            takes[taker], mark = mark.class_name, mark._replace(taken_at=float(found.scores[taker]))
        ranked.append(((False, truth.categories[row] not in classes, score - 1), mark))
    for row in found.rows_of(image):
        number, score, kind = int(found.categories[row]), float(found.scores[row]), BoxKind(analysis.kinds[row])
        labelled = int(truth.categories[analysis.about[row]]) if kind is BoxKind.WRONG_CLASS else number
        style = kind.name.lower() if summary.metrics.thresholds else "detection"
        remark = f"labelled {tables.categories[labelled]}" if labelled != number else ""
        if kind is not BoxKind.UNSCORED:
            mark = mark_of(tables, found, row, style, score, remark)._replace(takes=takes.get(row, ""))
            ranked.append(((score < least, classes.isdisjoint((number, labelled)), -score), mark))
    return [mark for _, mark in sorted(ranked, key=lambda pair: pair[0])]


def mark_of(tables: Tables, boxes: Truth | Found, row: int, kind: str, score: float, remark: str = "") -> Mark:
    name, box = tables.categories[boxes.categories[row]], boxes.boxes_xywh[row].tolist()
    return Mark(kind, name, box, float(score), remark, tables.shape_of(boxes, row))


def _cases(summary: Summary, among: Integers) -> Cases:
    """By missed objects plus false boxes."""
    tables, analysis, least = summary.tables, summary.analysis, shipped_threshold(summary)
    objects = tables.truth[tables.objects]
    false = tables.found[analysis.false & (tables.found.scores >= least)]
    false = false[np.isin(false.categories, objects.categories)]
    cases = worst_cases(
        np.concatenate([objects.images, false.images]),
        np.concatenate([objects.categories, false.categories]),
        np.concatenate([analysis.found_at[tables.objects] < least, np.ones(len(false))]),
        among,
    )
    return _with_crops(cases, summary, among) if summary.metrics.thresholds else cases


def _with_crops(cases: Cases, summary: Summary, among: Integers) -> Cases:
    """Adds images until each count that leads to crops has a few. Those that are there already come first."""
    least, for_crops = shipped_threshold(summary), dict[int, set[int]]()
    is_usable, is_chosen = (np.isin(np.arange(summary.tables.images), some) for some in (among, list(cases.images)))
    for group, wanted in _cropped_groups(summary):
        rows, images = group.at(least), group.boxes.images
        rows = rows[is_usable[images[rows]]]
        for row in rows[np.argsort(~is_chosen[images[rows]], kind="stable")[:wanted]]:
            is_chosen[images[row]] = True
            for_crops.setdefault(int(images[row]), set()).add(int(group.boxes.categories[row]))
    return dataclasses.replace(cases, for_crops=for_crops)


def _cropped_groups(summary: Summary) -> Iterator[tuple[Group, int]]:
    yield from ((one, _CROPS_OF_A_CONFUSION) for one in confusions_of(summary, [shipped_threshold(summary)]).values())
    yield from ((one, _CROPS_OF_A_CELL) for row in matrix_of(summary).cells for one in row)
    yield from ((one, _CROPS_OF_A_KIND) for one in kinds_of(summary).values())


def _doubted(summary: Summary, among: Integers) -> list[int]:
    if not summary.metrics.thresholds:
        return []
    images = summary.tables.found.images[suspects(summary.tables, summary.analysis, summary.min_score)]
    return list(dict.fromkeys(images[np.isin(images, among)].tolist()))[:_SUSPECTS_SHOWN]


def _doubts_in(summary: Summary, image: int, least: float) -> list[Mark]:
    marks = marks_of(summary, image, set())
    doubts = [one for one in marks if one.kind == "background" and (one.score or 0) >= least]
    return doubts + [one._replace(kind="known", score=None) for one in marks if one.kind in ("label", "crowd")]
