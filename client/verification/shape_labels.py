"""Whether the labels show that the shapes are wrong where the boxes are right. The reference may share that fault."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from dalidet.boxes import match_boxes
from dalidet.builds.card import Card
from dalidet.client.metrics.tables import Found, Tables, Truth
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.metrics.verdicts.verdict import StageFault
from dalidet.client.verification.shape_stages import Repair, suspicions_of
from dalidet.data.shards.shapes import called
from dalidet.detections import Detections

# Of the task's own overlap, on average:
_NEXT_TO_NOTHING = 0.15
_MIN_GAIN, _MIN_FIT = 0.1, 0.5  # of a repair
_MIN_OBJECTS = 16
_MAX_IMAGES, _MAX_OBJECTS = 100, 50  # the second of each image


def check_against_labels(tables: Tables, sizes_hw: Sequence[tuple[int, int] | None], card: Card) -> list[StageFault]:
    if tables.measure.task == "boxes":
        return []
    pairs = list(islice(_found_objects(tables, sizes_hw), _MAX_IMAGES))
    if (count := sum(len(truth) for _, truth in pairs)) < _MIN_OBJECTS:
        return []
    fit = _fit(pairs, tables, lambda pair: pair.served.shapes)
    repaired, cause = max(
        ((_fit(pairs, tables, repair), cause) for cause, repair in suspicions_of(card)), default=(0, "")
    )
    message = f"the {called([card.task])} do not fit the labels"
    evidence = (
        f"the boxes find {count} labelled objects, but their shapes overlap the labels by only {fit:.2f} on average"
    )
    if repaired >= max(fit + _MIN_GAIN, _MIN_FIT):
        message, evidence = f"{message}: {cause}", f"{evidence}. With that put right, the overlap is {repaired:.2f}"
    elif fit >= _NEXT_TO_NOTHING:
        return []
    remedy = "check how the model was exported, and how the labels were written"
    return [StageFault(card.task, message, "the labelled samples", evidence=evidence, remedy=remedy)]


def _found_objects(tables: Tables, sizes_hw: Sequence[tuple[int, int] | None]) -> Iterator[tuple[Pair, Truth]]:
    """For each image, the best detections whose boxes fit a label, beside those labels."""
    labels = tables.truth[tables.objects].by_image(tables.images)
    for truth, found, size_hw in zip(labels, tables.found.by_image(tables.images), sizes_hw, strict=True):
        best = found[: min(len(truth), _MAX_OBJECTS)]
        same_class = best.categories[:, None] == truth.categories
        partners = match_boxes(best.boxes_xyxy, truth.boxes_xyxy, allowed=same_class).partners()
        if size_hw and len(rows := np.flatnonzero(partners >= 0)):
            yield Pair(_as_detections(best[rows], tables), Detections.empty(), size_hw), truth[partners[rows]]


def _as_detections(boxes: Found, tables: Tables) -> Detections:
    assert boxes.shapes is not None
    scores, classes = np.ones(len(boxes), np.float32), boxes.categories.astype(np.int32)
    return Detections(boxes.boxes_xyxy.astype(np.float32), scores, classes, shapes=tables.task.shapes_of(boxes.shapes))


def _fit(pairs: Sequence[tuple[Pair, Truth]], tables: Tables, repair: Repair) -> float:
    measure, each = tables.measure, []
    for pair, truth in pairs:
        assert truth.shapes is not None
        each.append(measure.overlap(measure.found_rows(repair(pair)), truth.shapes, truth.areas).diagonal())
    return float(np.concatenate(each).mean())
