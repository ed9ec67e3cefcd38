"""COCO's or LVIS's metrics for a list of records."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np

from dalidet.client.metrics.federation import Federation
from dalidet.client.metrics.measures import BOXES, Measure
from dalidet.client.metrics.tables import COCO_DETECTIONS, SIZES, Floats, Found, Tables, Truth

_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # COCO's area ranges
_IOU_50, _IOU_75 = 0, 5

_CLASSES_AT_ONCE = 128  # hotcoco holds 300 kB for each


@dataclass(frozen=True)
class _Precisions:
    """From 0 to 1; None where the data has no such object."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


@dataclass(frozen=True)
class Accuracy(_Precisions):
    ar100: float | None


@dataclass(frozen=True)
class FullAccuracy(_Precisions):
    """With every detection that the build gives."""

    ar: float | None
    max_detections: int


@dataclass(frozen=True)
class TaskAccuracy(_Precisions):
    """By the overlap of masks, keypoints or oriented boxes."""

    ar: float | None
    ap_probiou: float | None = None  # of oriented boxes


@dataclass(frozen=True)
class ClassScore:
    id: int
    name: str
    objects: int
    ap: float | None
    ap50: float | None


@dataclass(frozen=True)
class Scores:
    accuracy: Accuracy
    per_class: list[ClassScore]
    precision_by_recall: dict[str, list[float]]  # 101 recall levels, at IoU 0.5, at 0.75 and over all


def score(tables: Tables) -> Scores:
    """By the tables' own measure."""
    numbers = tables.numbers
    precision, recall = _evaluate(tables, tables.limit)
    objects = Counter(tables.truth.categories[tables.objects].tolist())
    present = {column: number for column, number in enumerate(numbers) if objects[number]}
    per_class = [
        ClassScore(
            id=number,
            name=tables.categories[number],
            objects=objects[number],
            ap=_mean(precision[:, :, column, _ALL]),
            ap50=_mean(precision[_IOU_50, :, column, _ALL]),
        )
        for column, number in present.items()
    ]
    curves = {}
    if present:
        by_iou = precision[..., _ALL][:, :, list(present)].clip(min=0).mean(axis=2)
        chosen = {"0.5": by_iou[_IOU_50], "0.75": by_iou[_IOU_75], "0.5 to 0.95": by_iou.mean(axis=0)}
        curves = {f"{tables.measure.overlap_name} {at}": curve.round(4).tolist() for at, curve in chosen.items()}
    return Scores(_accuracy(precision, recall[..., 0 if tables.measure is BOXES else -1]), per_class, curves)


def score_at(tables: Tables, max_detections: int, usual: Accuracy) -> FullAccuracy:
    """With as many detections as the build gives, where the `usual` figures count only the benchmark's number."""
    figures = usual
    if tables.federation or most_of_one_class(tables.found) > COCO_DETECTIONS:
        precision, recall = _evaluate(tables, max_detections)
        figures = _accuracy(precision, recall[..., -1])
    ap, ap50, ap75, small, medium, large, ar = dataclasses.astuple(figures)
    return FullAccuracy(ap, ap50, ap75, small, medium, large, ar, max_detections)


def most_of_one_class(boxes: Truth | Found) -> int:
    """In any one image."""
    return int(np.unique(boxes.cells, return_counts=True)[1].max(initial=0))


def class_blind_ap50(tables: Tables) -> float:
    """Of the first images, where there are very many."""
    images = int(tables.found.images[BOXES.at_once]) if len(tables.found) > BOXES.at_once else tables.images
    truth, found = tables.truth[tables.truth.images < images], tables.found[tables.found.images < images]
    truth = dataclasses.replace(truth, categories=np.zeros_like(truth.categories))
    found = dataclasses.replace(found, categories=np.zeros_like(found.categories))
    precision, _ = _evaluate(Tables(images, {0: ""}, frozenset(), truth, found), COCO_DETECTIONS)
    return _mean(precision[_IOU_50, ..., _ALL]) or 0.0


def evaluator_for(
    truth: Truth, found: Found, limit: int, measure: Measure, federation: Federation | None = None
) -> hotcoco.COCOeval:
    """For the images and categories of these boxes. Every one of `found` must be among `Tables.scored`."""
    images: dict[int, dict[str, Any]] = {
        image: {"id": image, "height": 0, "width": 0} for image in np.union1d(truth.images, found.images).tolist()
    }
    if federation:
        for image, entry in images.items():
            partial = [number for number in federation.partial.get(image, ()) if number >= 0]
            entry |= {"neg_category_ids": [], "not_exhaustive_category_ids": partial}
        absent = found[~np.isin(found.cells, truth.cells)]
        for image, number in set(zip(absent.images.tolist(), absent.categories.tolist(), strict=True)):
            images[image]["neg_category_ids"].append(number)
    categories = [{"id": number, "name": str(number)} for number in np.unique(truth.categories).tolist()]
    rows: Any
    if measure is BOXES:
        columns = truth.images, truth.categories, truth.boxes_xywh
        labels = hotcoco.COCO.from_arrays(
            list(images.values()), categories, *columns, area=truth.areas, iscrowd=truth.crowd
        )
        rows = np.column_stack([found.images, found.boxes_xywh, found.scores, found.categories])
    else:
        annotations = coco_annotations(truth, measure)
        labels = hotcoco.COCO({"images": list(images.values()), "categories": categories, "annotations": annotations})
        rows = _coco_results(found, measure)
    results = hotcoco.LVISResults(labels, rows, limit) if federation else labels.load_res(rows)
    evaluator = hotcoco.COCOeval(labels, results, measure.iou_type, lvis_style=bool(federation))
    evaluator.params.max_dets = sorted({COCO_DETECTIONS, limit})
    evaluator.params.area_rng = [list(ends) for ends in SIZES.values()]
    measure.configure(evaluator.params)
    return evaluator


def coco_annotations(truth: Truth, measure: Measure) -> list[dict[str, Any]]:
    """Images go by their places."""
    columns = (one.tolist() for one in (truth.images, truth.categories, truth.boxes_xywh, truth.areas, truth.crowd))
    shapes = [{}] * len(truth) if truth.shapes is None else measure.coco_fields(truth.shapes, of_labels=True)
    return [
        {"id": index, "image_id": image, "category_id": category, "bbox": box, "area": area, "iscrowd": int(crowd)}
        | own
        for index, (image, category, box, area, crowd, own) in enumerate(zip(*columns, shapes, strict=True), 1)
    ]


def _coco_results(found: Found, measure: Measure) -> list[dict[str, Any]]:
    assert found.shapes is not None
    columns = (one.tolist() for one in (found.images, found.categories, found.boxes_xywh, found.scores))
    shapes = measure.coco_fields(found.shapes, of_labels=False) if len(found) else []
    for fields, image, category, box, confidence in zip(shapes, *columns, strict=True):
        fields.update(image_id=image, category_id=category, bbox=box, score=confidence)
    return shapes


def _evaluate(tables: Tables, limit: int) -> tuple[Floats, Floats]:
    """Precision by IoU, recall level, class and area; recall by IoU, class, area, and at 100 and at the limit."""
    numbers, scored = tables.numbers, tables.scored(limit)
    precision, recall = np.full((10, 101, len(numbers), 4), -1.0), np.full((10, len(numbers), 4, 2), -1.0)
    for group in _groups_of_classes(tables):
        truth = tables.truth[np.isin(tables.truth.categories, group)]
        found = tables.found[np.flatnonzero(scored & np.isin(tables.found.categories, group))]
        evaluator = evaluator_for(truth, found, limit, tables.measure, tables.federation)
        evaluator.evaluate()
        evaluator.accumulate()
        figures, columns = evaluator.eval, np.searchsorted(numbers, group)
        assert figures
        precision[:, :, columns] = np.asarray(figures["precision"])[..., -1]
        recall[:, columns] = np.asarray(figures["recall"])[..., [0, -1]]
        del evaluator, figures  # before the next is made
    return precision, recall


def _groups_of_classes(tables: Tables) -> Iterator[Sequence[int]]:
    """Of those that have labels; no other has an AP."""
    numbers, counts = np.unique(tables.found.categories, return_counts=True)
    detections = dict(zip(numbers.tolist(), counts.tolist(), strict=True))
    group: list[int] = []
    for number in np.unique(tables.truth.categories[tables.truth.categories >= 0]).tolist():
        is_full = sum(detections.get(one, 0) for one in (*group, number)) > tables.measure.at_once
        if group and (is_full or len(group) == _CLASSES_AT_ONCE):
            yield group
            group = []
        group.append(number)
    if group:
        yield group


def _accuracy(precision: Floats, recall: Floats) -> Accuracy:
    return Accuracy(
        ap=_mean(precision[..., _ALL]),
        ap50=_mean(precision[_IOU_50, ..., _ALL]),
        ap75=_mean(precision[_IOU_75, ..., _ALL]),
        ap_small=_mean(precision[..., _SMALL]),
        ap_medium=_mean(precision[..., _MEDIUM]),
        ap_large=_mean(precision[..., _LARGE]),
        ar100=_mean(recall[..., _ALL]),
    )


def _mean(values: Floats) -> float | None:
    known = values[values >= 0]
    return float(known.mean()) if known.size else None
