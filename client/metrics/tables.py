"""A run's labels and detections as columns, in the data's own category ids."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.client.metrics.federation import Federation, pair_keys
from dalidet.client.runs.records import Record
from dalidet.data.classes import Matching, Names, match_classes
from dalidet.detections import Detections

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Rules = Literal["coco", "lvis"]

COCO_DETECTIONS = 100  # of each class in an image
LVIS_DETECTIONS = 300  # of all classes in an image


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

    @property
    def rules(self) -> Rules:
        return "lvis" if self.federation else "coco"

    @property
    def limit(self) -> int:
        """The detections that these rules score."""
        return LVIS_DETECTIONS if self.federation else COCO_DETECTIONS

    @property
    def objects(self) -> Flags:
        """Which labels are objects to be found."""
        return ~self.truth.crowd & (self.truth.categories >= 0)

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
    if (found.categories < 0).any():
        found = found[found.categories >= 0]
    return Tables(len(records), categories, matched, truth, found, federation, matching)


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
