"""A run's labels and detections as columns, in the data's own category ids."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.client.metrics.federation import Federation, pair_keys
from dalidet.client.metrics.measures import BOXES, MEASURES, Measure, Rows
from dalidet.client.runs.records import Record
from dalidet.data.classes import Matching, Names, match_classes
from dalidet.data.shards.shapes import called
from dalidet.detections import Detections
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Rules = Literal["coco", "lvis"]

SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # COCO's areas
IOUS = np.linspace(0.5, 0.95, 10).tolist()
COCO_DETECTIONS = BOXES.limit  # of each class in an image
LVIS_DETECTIONS = 300  # of all classes in an image


@dataclass(frozen=True, eq=False)
class _Boxes:
    """Parallel arrays with one entry for each box, in the order of the images."""

    images: Integers  # each image's place in the list of records
    boxes_xywh: Floats
    categories: Integers
    shapes: Rows | None = field(default=None, kw_only=True)  # as `Tables.task` holds them

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(**{name: column[chosen] for name, column in vars(self).items() if column is not None})

    @property
    def boxes_xyxy(self) -> Floats:
        corner, extent = np.split(self.boxes_xywh, 2, axis=1)
        return np.hstack([corner, corner + extent])

    @property
    def cells(self) -> Integers:
        """One number for each pair of an image and a category."""
        return pair_keys(self.images, self.categories)

    def rows_of(self, image: int) -> range:
        return range(*self.images.searchsorted([image, image + 1]))

    def by_image(self, count: int) -> list[Self]:
        return [self[rows] for rows in self.spans(count)]

    def spans(self, count: int) -> list[slice]:
        """The rows of each image."""
        return [slice(*ends) for ends in itertools.pairwise(self.images.searchsorted(range(count + 1)).tolist())]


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
    task: Measure = BOXES  # that of the model's answers
    measure: Measure = BOXES  # what is right and false goes by: the task's own, where the labels allow it
    unscored: str | None = None  # why they do not

    def by_boxes(self) -> Self:
        return dataclasses.replace(self, measure=BOXES)

    def shape_of(self, boxes: Truth | Found, row: int) -> Shapes:
        return NO_SHAPES if boxes.shapes is None else self.task.shapes_of(boxes.shapes[[row]])

    def overlap(self, found: Integers, labels: Integers) -> Floats:
        """Of these rows of each, as the AP has it."""
        if self.measure is BOXES:
            boxes = self.found.boxes_xywh[found], self.truth.boxes_xywh[labels]
            return hotcoco.primitives.bbox_iou(*boxes, [False] * len(labels))
        assert self.found.shapes is not None and self.truth.shapes is not None
        return self.measure.overlap(self.found.shapes[found], self.truth.shapes[labels], self.truth.areas[labels])

    @property
    def rules(self) -> Rules:
        return "lvis" if self.federation else "coco"

    @property
    def limit(self) -> int:
        """The detections that these rules score."""
        return LVIS_DETECTIONS if self.federation else self.measure.limit

    @property
    def objects(self) -> Flags:
        """Which labels are objects to be found."""
        truth = self.truth
        objects = ~truth.crowd & (truth.categories >= 0)
        return objects if truth.shapes is None else objects & self.measure.are_objects(truth.shapes)

    @property
    def numbers(self) -> list[int]:
        return sorted(number for number in self.categories if number >= 0)

    def checked(self) -> Found:
        """The detections of classes that were looked for in their image, which alone can be right or false."""
        if not self.federation:
            return self.found
        return self.found[self.federation.are_checked(self.found.cells, self.truth.cells)]

    def scored(self, limit: int | None = None) -> Flags:
        """Which detections these rules score: the best `limit`, if their class was looked for."""
        found, limit = self.found, limit or self.limit
        chosen = np.ones(len(found), bool)
        for rows in (rows for rows in found.spans(self.images) if rows.stop - rows.start > limit):
            groups = found.categories[rows] * (self.federation is None)
            order = np.lexsort((-found.scores[rows], groups))
            chosen[rows.start + order] = np.arange(len(order)) - groups[order].searchsorted(groups[order]) < limit
        return chosen & self.federation.are_checked(found.cells, self.truth.cells) if self.federation else chosen

    def federated_lists(self) -> Iterator[dict[str, list[int]]]:
        """For each image, under LVIS's keys."""
        assert self.federation
        numbers = self.numbers
        for image, truth in enumerate(self.truth.by_image(self.images)):
            yield self.federation.lists_of(image, numbers, set(truth.categories.tolist()))


def tabulate(records: Sequence[Record], model: Names, data: Names | None, *, boxes_only: bool = False) -> Tables:
    """Detections of classes that the data lacks are left out, as COCO's own scoring ignores them."""
    task = BOXES if boxes_only else _task_of(records)
    unscored = None if task is BOXES else _why_unscored(task, records)
    measure = BOXES if unscored else task
    categories = dict(model if data is None else data)
    truth, found = _truth_of(records, measure), _found_in(records, task)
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
    if (found.categories < 0).any():
        found = found[found.categories >= 0]
    return Tables(len(records), categories, matched, truth, found, federation, matching, task, measure, unscored)


def rows_by_value(values: Integers, rows: Integers | None = None) -> dict[int, Integers]:
    """For each value, the rows that hold it, in their order; of all rows, or of those given."""
    order = np.argsort(values, kind="stable") if rows is None else rows[np.argsort(values[rows], kind="stable")]
    ranked = values[order]
    return {
        int(values[group[0]]): group for group in np.split(order, np.flatnonzero(np.diff(ranked)) + 1) if len(group)
    }


def _xywh(boxes_xyxy: NDArray[Any]) -> Floats:
    """Rounded as it is written, so that the files score exactly as the tables do."""
    boxes = boxes_xyxy.astype(np.float64)
    boxes[:, 2] -= boxes[:, 0]
    boxes[:, 3] -= boxes[:, 1]
    return boxes.round(3, out=boxes)


def _task_of(records: Sequence[Record]) -> Measure:
    """A replay keeps the labels' shapes only for its model's task, so they tell it where nothing was detected."""
    labels = [one.notes["shapes"] for one in records if "shapes" in one.notes]
    answers = [one.detections for one in records if len(one.detections) or one.detections.shapes is not NO_SHAPES]
    name = answers[0].shapes.name if answers else labels[0]["task"] if labels else BOXES.task
    return BOXES if name == BOXES.task else MEASURES[name].for_labels([one for one in labels if one["task"] == name])


def _why_unscored(task: Measure, records: Sequence[Record]) -> str | None:
    having = [one for one in records if _shapes_in(one, task)]
    lacking = [one for one in records if not (one.error or _shapes_in(one, task))]
    if lacking or not having:
        which = f"{len(lacking)} of the {len(records)} samples" if having else "the shards"
        return f"{which} have no {called([task.task])} (if the data set has them, pack it again)"
    misfits = (task.misfit(one.detections.shapes, one.notes) for one in having if len(one.detections))
    return next(filter(None, misfits), None)


def _shapes_in(record: Record, task: Measure) -> Any:
    """Its `ShapeLabels` for that task, if they have an entry for each of its boxes."""
    labels = record.notes.get("shapes")
    return labels if labels and (labels["task"], len(labels["shapes"])) == (task.task, len(record.targets)) else None


def _truth_of(records: Sequence[Record], measure: Measure) -> Truth:
    counts = [len(record.targets) for record in records]
    corners, classes = np.split(np.concatenate([np.zeros((0, 5)), *(one.targets for one in records)]), [4], axis=1)
    boxes = _xywh(corners)
    areas, crowd = boxes[:, 2:].prod(axis=1), np.zeros(len(boxes), bool)
    shapes = []
    for record, count, end in zip(records, counts, itertools.accumulate(counts), strict=True):
        if len(record.notes.get("iscrowd", ())) == count > 0:
            crowd[end - count : end] = record.notes["iscrowd"]
        if len(record.notes.get("area", ())) == count > 0:
            areas[end - count : end] = record.notes["area"]
        if measure is not BOXES:
            own = _shapes_in(record, measure) or {"shapes": [None] * count, "areas": areas[end - count : end]}
            areas[end - count : end] = own["areas"]
            shapes.append(measure.truth_rows(own["shapes"], boxes[end - count : end], record.notes))
    images, categories = np.repeat(np.arange(len(records)), counts), classes.ravel().astype(np.int64)
    return Truth(images, boxes, categories, areas, crowd, shapes=np.concatenate(shapes) if shapes else None)


def _found_in(records: Sequence[Record], task: Measure) -> Found:
    """In the model's class ids."""
    every = [Detections.empty(), *(record.detections for record in records)]
    shapes = [task.found_rows(one.shapes) for one in every if len(one) and task is not BOXES]
    return Found(
        images=np.repeat(np.arange(-1, len(records)), [len(one) for one in every]),
        boxes_xywh=_xywh(np.concatenate([one.boxes_xyxy for one in every])),
        categories=np.concatenate([one.class_ids for one in every]).astype(np.int64),
        scores=np.concatenate([one.scores for one in every]).astype(np.float64).round(8),
        shapes=None if task is BOXES else np.concatenate(shapes or [np.zeros(0)]),
    )
