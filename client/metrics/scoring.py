"""COCO's or LVIS's metrics for a list of records."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.client.detections import Detections
from dalidet.client.metrics.federation import Federation, pair_keys
from dalidet.client.runs.records import Record
from dalidet.data.classes import Matching, Names, match_classes

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Rules = Literal["coco", "lvis"]

COCO_DETECTIONS = 100  # of each class in an image
LVIS_DETECTIONS = 300  # of all classes in an image

_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # COCO's area ranges
_IOU_50, _IOU_75 = 0, 5


@dataclass(frozen=True, eq=False)
class _Boxes:
    """Parallel arrays with one entry for each box, in the order of the images."""

    images: Integers  # each image's place in the list of records
    boxes_xywh: Floats
    categories: Integers

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))

    @property
    def boxes_xyxy(self) -> Floats:
        corner, extent = np.split(self.boxes_xywh, 2, axis=1)
        return np.hstack([corner, corner + extent])

    def by_image(self, count: int) -> list[Self]:
        ends = self.images.searchsorted(range(count + 1))
        return [self[start:end] for start, end in itertools.pairwise(ends)]


@dataclass(frozen=True, eq=False)
class Truth(_Boxes):
    areas: Floats
    crowd: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Found(_Boxes):
    scores: Floats


@dataclass(frozen=True)
class Tables:
    """A run's labels and detections, both in the data's own category ids."""

    images: int
    categories: Names  # the data's, and an entry for each number in the labels that has no name
    matched: frozenset[int]  # the categories that the model can name
    truth: Truth
    found: Found
    federation: Federation | None = None
    matching: Matching = field(default_factory=Matching)

    @property
    def rules(self) -> Rules:
        return "lvis" if self.federation else "coco"

    @property
    def limit(self) -> int:
        """The detections that these rules score."""
        return LVIS_DETECTIONS if self.federation else COCO_DETECTIONS

    @property
    def numbers(self) -> list[int]:
        return sorted(number for number in self.categories if number >= 0)

    def checked(self) -> Found:
        """The detections of classes that were looked for in their image, which alone can be right or false."""
        if not self.federation:
            return self.found
        found, truth = (pair_keys(one.images, one.categories) for one in (self.found, self.truth))
        return self.found[self.federation.are_checked(found, truth)]

    def federated_lists(self) -> Iterator[dict[str, list[int]]]:
        """For each image, under LVIS's keys."""
        assert self.federation
        numbers = self.numbers
        for image, truth in enumerate(self.truth.by_image(self.images)):
            yield self.federation.lists_of(image, numbers, set(truth.categories.tolist()))


@dataclass(frozen=True)
class Accuracy:
    """From 0 to 1; None where the data has no such object."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar100: float | None


@dataclass(frozen=True)
class FullAccuracy:
    """As `Accuracy`, with every detection that the build gives."""

    max_detections: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar: float | None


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


def tabulate(records: Sequence[Record], model: Names, data: Names | None) -> Tables:
    """Detections of classes that the data lacks are left out, as COCO's own scoring ignores them."""
    categories, truth, found = dict(model if data is None else data), _truth_of(records), _found_in(records)
    labelled = np.unique(truth.categories).tolist()
    if data is None:
        matching = Matching({number: number for number in model})
    else:
        sums = np.bincount(found.categories.clip(0, max(model) + 1), found.scores * (found.categories >= 0))
        matching = match_classes(model, data, labelled=set(labelled), score_sums=dict(enumerate(sums.tolist())))
    for number in labelled:
        categories.setdefault(number, f"class {number}")
    for twin, kept in matching.merged.items():
        truth.categories[truth.categories == twin] = kept
    mapping = matching.category_by_class
    lookup = np.full(max(model) + 2, -1)  # its last entry stands for every id that the model does not name
    lookup[list(mapping)] = list(mapping.values())
    found = dataclasses.replace(found, categories=lookup[found.categories.clip(-1, len(lookup) - 1)])
    federation = Federation.of([record.notes for record in records], matching.merged)
    matched = frozenset(mapping.values())
    return Tables(len(records), categories, matched, truth, found[found.categories >= 0], federation, matching)


def score(tables: Tables) -> Scores:
    numbers = tables.numbers
    precision, recall = _evaluate(tables, numbers)
    objects = Counter(tables.truth.categories[~tables.truth.crowd].tolist())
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
        chosen = {"IoU 0.5": by_iou[_IOU_50], "IoU 0.75": by_iou[_IOU_75], "IoU 0.5 to 0.95": by_iou.mean(axis=0)}
        curves = {name: curve.round(4).tolist() for name, curve in chosen.items()}
    return Scores(_accuracy(precision, recall[..., 0]), per_class, curves)


def score_at(tables: Tables, max_detections: int, usual: Accuracy) -> FullAccuracy:
    """With as many detections as the build gives, where the `usual` figures count only the benchmark's number."""
    figures = usual
    if tables.federation or most_of_one_class(tables.found) > COCO_DETECTIONS:
        precision, recall = _evaluate(tables, tables.numbers, max_detections)
        figures = _accuracy(precision, recall[..., -1])
    ap, ap50, ap75, small, medium, large, ar = dataclasses.astuple(figures)
    return FullAccuracy(max_detections, ap, ap50, ap75, small, medium, large, ar)


def most_of_one_class(boxes: Truth | Found) -> int:
    """In any one image."""
    return int(np.unique(pair_keys(boxes.images, boxes.categories), return_counts=True)[1].max(initial=0))


def class_blind_ap50(tables: Tables) -> float:
    truth = dataclasses.replace(tables.truth, categories=np.zeros_like(tables.truth.categories))
    found = dataclasses.replace(tables.found, categories=np.zeros_like(tables.found.categories))
    precision, _ = _evaluate(Tables(tables.images, {0: ""}, frozenset(), truth, found), [0])
    return _mean(precision[_IOU_50, ..., _ALL]) or 0.0


def evaluator_for(tables: Tables, numbers: Sequence[int], max_detections: int | None = None) -> hotcoco.COCOeval:
    """By COCO's rules or, for federated labels, LVIS's. `max_detections` replaces their limit."""
    truth, found, limit = tables.truth[tables.truth.categories >= 0], tables.found, max_detections or tables.limit
    images: list[dict[str, Any]] = [{"id": image, "height": 0, "width": 0} for image in range(tables.images)]
    if tables.federation:
        for image, lists in zip(images, tables.federated_lists(), strict=True):
            image |= lists
    labels = hotcoco.COCO.from_arrays(
        images,
        [{"id": number, "name": str(number)} for number in numbers],
        truth.images,
        truth.categories,
        truth.boxes_xywh,
        area=truth.areas,
        iscrowd=truth.crowd,
    )
    rows = np.column_stack([found.images, found.boxes_xywh, found.scores, found.categories])
    results = hotcoco.LVISResults(labels, rows, limit) if tables.federation else labels.load_res(rows)
    evaluator = hotcoco.COCOeval(labels, results, "bbox", lvis_style=bool(tables.federation))
    if limit > COCO_DETECTIONS:
        evaluator.params.max_dets = [COCO_DETECTIONS, limit]
    evaluator.evaluate()
    return evaluator


def _evaluate(tables: Tables, numbers: Sequence[int], max_detections: int | None = None) -> tuple[Floats, Floats]:
    """Precision by IoU, recall level, class and area; recall by IoU, class, area, and at 100 and at the limit."""
    if not len(tables.truth):
        return np.full((10, 101, len(numbers), 4), -1.0), np.full((10, len(numbers), 4, 2), -1.0)
    evaluator = evaluator_for(tables, numbers, max_detections)
    evaluator.accumulate()
    assert evaluator.eval
    limits = [list(evaluator.params.max_dets).index(COCO_DETECTIONS), -1]
    return np.asarray(evaluator.eval["precision"])[..., -1], np.asarray(evaluator.eval["recall"])[..., limits]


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


def _xywh(boxes_xyxy: NDArray[Any]) -> Floats:
    """Rounded as it is written, so that the files score exactly as the tables do."""
    low, high = np.split(boxes_xyxy.astype(np.float64), 2, axis=1)
    return np.hstack([low, high - low]).round(3)


def _truth_of(records: Sequence[Record]) -> Truth:
    counts = [len(record.targets) for record in records]
    corners, classes = np.split(np.concatenate([np.zeros((0, 5)), *(one.targets for one in records)]), [4], axis=1)
    boxes = _xywh(corners)
    areas, crowd = boxes[:, 2:].prod(axis=1), np.zeros(len(boxes), bool)
    for record, count, end in zip(records, counts, itertools.accumulate(counts), strict=True):
        if len(record.notes.get("iscrowd", ())) == count > 0:
            crowd[end - count : end] = record.notes["iscrowd"]
        if len(record.notes.get("area", ())) == count > 0:
            areas[end - count : end] = record.notes["area"]
    return Truth(np.repeat(np.arange(len(records)), counts), boxes, classes.ravel().astype(np.int64), areas, crowd)


def _found_in(records: Sequence[Record]) -> Found:
    """In the model's class ids."""
    every = [Detections.empty(), *(record.detections for record in records)]
    return Found(
        images=np.repeat(np.arange(-1, len(records)), [len(one) for one in every]),
        boxes_xywh=_xywh(np.concatenate([one.boxes_xyxy for one in every])),
        categories=np.concatenate([one.class_ids for one in every]).astype(np.int64),
        scores=np.concatenate([one.scores for one in every]).astype(np.float64).round(8),
    )
