"""Finds the images that a detector gets most wrong."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalidet.boxes import overlaps, pair_up
from dalidet.client.detections import CONFIDENT
from dalidet.client.metrics.scoring import Found, Tables, Truth
from dalidet.client.runs.records import Record

SHOWN = 6


@dataclass(frozen=True)
class Mark:
    kind: str  # truth, missed, right or false
    xywh: list[float]
    caption: str


@dataclass(frozen=True)
class Marked:
    record: Record
    marks: list[Mark]

    def count(self, *kinds: str) -> int:
        return sum(mark.kind in kinds for mark in self.marks)


def worst_images(records: Sequence[Record], tables: Tables) -> list[Marked]:
    """By missed objects plus confident false detections, at an IoU of 0.5. Ties go to the earlier sample."""
    checked = tables.checked()
    truth, found = tables.truth.by_image(len(records)), checked[checked.scores >= CONFIDENT].by_image(len(records))
    marked = (
        Marked(record, _marks(labels, detections, tables))
        for record, labels, detections in zip(records, truth, found, strict=False)
        if not record.error
    )
    return heapq.nlargest(SHOWN, marked, key=lambda image: image.count("missed", "false"))


def _marks(truth: Truth, found: Found, tables: Tables) -> list[Mark]:
    fit = overlaps(found.boxes_xyxy, truth.boxes_xyxy) * (found.categories[:, None] == truth.categories)
    partners = pair_up(fit * (fit >= 0.5) * ~truth.crowd)
    excused = (fit * truth.crowd).any(axis=1) | (not len(tables.truth))  # in a crowd, or there are no labels at all
    met, right = np.isin(np.arange(len(truth)), partners) | truth.crowd, (partners >= 0) | excused
    if tables.federation and len(found):  # beyond the labels of a partly labelled class: neither right nor false
        shown = right | ~np.isin(found.categories, list(tables.federation.partial.get(int(found.images[0]), ())))
        found, right = found[shown], right[shown]
    labels = zip(met, truth.boxes_xywh.tolist(), truth.categories.tolist(), strict=True)
    detections = zip(right, found.boxes_xywh.tolist(), found.categories.tolist(), found.scores, strict=True)
    return [Mark("truth" if good else "missed", box, tables.categories[number]) for good, box, number in labels] + [
        Mark("right" if good else "false", box, f"{tables.categories[number]} {score:.2f}")
        for good, box, number, score in detections
    ]
