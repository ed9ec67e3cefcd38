"""Which detection finds which object: the matching behind the AP, kept box by box."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dalidet.client.metrics.federation import is_among
from dalidet.client.metrics.measures import BOXES
from dalidet.client.metrics.scoring import evaluator_for
from dalidet.client.metrics.tables import IOUS, SIZES, Flags, Integers, Tables

_CELLS_AT_ONCE = 5000  # hotcoco gives a dict of lists for each


@dataclass(frozen=True, eq=False)
class Matches:
    """A detection that is not `counted` is neither right nor false: in a crowd, of another size, or not scored."""

    right: Flags  # (IoUs, detections)
    counted: Flags  # (IoUs, detections)
    partners: Integers  # (detections,): the label that each finds at the first IoU, or -1
    objects: Flags  # (labels,): those that are to be found


def objects_of_size(tables: Tables, size: str) -> Flags:
    least, most = SIZES[size]
    return tables.objects & (least <= tables.truth.areas) & (tables.truth.areas <= most)


def match(tables: Tables, *, size: str = "all", ious: int = len(IOUS)) -> Matches:
    """At the first `ious` of COCO's ten thresholds."""
    truth, found, scored, (least, most) = tables.truth, tables.found, tables.scored(), SIZES[size]
    areas = found.boxes_xywh[:, 2] * found.boxes_xywh[:, 3]
    matches = Matches(
        right=np.zeros((ious, len(found)), bool),
        counted=np.tile(scored & (least <= areas) & (areas <= most), (ious, 1)),
        partners=np.full(len(found), -1),
        objects=objects_of_size(tables, size),
    )
    del areas
    # Only where an image has both labels and detections of a class is there anything to match.
    detections = np.flatnonzero(scored & is_among(found.cells, truth.cells))
    cells, own_cells = np.unique(found[detections].cells, return_inverse=True)
    labels = np.flatnonzero(is_among(truth.cells, cells))
    label_cells = cells.searchsorted(truth.cells[labels])
    step = _CELLS_AT_ONCE * tables.measure.at_once // BOXES.at_once
    for start in range(0, len(cells), step):
        some, theirs = ((start <= one) & (one < start + step) for one in (own_cells, label_cells))
        _match_cells(
            tables, matches, SIZES[size], (labels[theirs], label_cells[theirs]), (detections[some], own_cells[some])
        )
    if tables.federation:
        matches.counted[...] &= matches.right | ~tables.federation.are_partial(found.cells)
    return matches


@contextmanager
def _collector_paused() -> Iterator[None]:
    """hotcoco's many lists hold no cycles, and searching them for some more than doubles the time of matching."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _match_cells(
    tables: Tables,
    matches: Matches,
    areas: tuple[float, float],
    labels: tuple[Integers, Integers],
    detections: tuple[Integers, Integers],
) -> None:
    """Fills in `matches`. Each pair is some rows and their cells, which hotcoco is given as images of one class."""
    (label_rows, label_cells), (rows, cells), ious = labels, detections, len(matches.right)
    evaluator = evaluator_for(
        dataclasses.replace(tables.truth[label_rows], images=label_cells, categories=np.zeros_like(label_cells)),
        dataclasses.replace(tables.found[rows], images=cells, categories=np.zeros_like(cells)),
        tables.limit,
        tables.measure,
    )
    evaluator.params.iou_thrs, evaluator.params.area_rng = IOUS[:ious], [list(areas)]
    evaluator.evaluate()
    entries = [entry for entry in evaluator.eval_imgs if entry]
    rows = rows[np.array([number for entry in entries for number in entry["dtIds"]]) - 1]  # ids count from 1
    partners, ignored = (
        np.array([[value for entry in entries for value in entry[key][iou]] for iou in range(ious)])
        for key in ("dtMatches", "dtIgnore")
    )
    right = (partners > 0) & ~ignored
    matches.right[:, rows], matches.counted[:, rows] = right, ~ignored
    matches.partners[rows[right[0]]] = label_rows[partners[0, right[0]] - 1]
