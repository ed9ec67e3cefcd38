"""Two answers for one image, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dalidet.client.metrics.agreement import partners_in, shape_overlap
from dalidet.client.metrics.tables import Flags, Integers
from dalidet.client.report.figures import Figure, Mark, Panel, Tally
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.detections import Detections
from dalidet.tasks import NO_SHAPES

PAIR_TALLIES = (Tally("on one side only", ["only"], (0, 1)), Tally("on both sides", ["shared"]))


class ShownAnswer(NamedTuple):
    title: str
    found: Detections  # in class ids that the two sides share
    class_names: Sequence[str]  # of each detection, as its own model calls it


@dataclass(frozen=True)
class Pairing:
    titles: tuple[str, str]
    marks: tuple[list[Mark], list[Mark]]
    unmatched: int
    # The most by which two boxes that match differ:
    pixels_apart: float
    scores_apart: float
    shapes_apart: float  # 1 less the task's own overlap; 0 for boxes

    def figure(self, name: str, picture: Thumbnail | None) -> Figure:
        note = ""
        if self.unmatched < sum(map(len, self.marks)):
            note = (
                f"matching boxes differ by up to {self.pixels_apart:.1f} pixels, and {self.scores_apart:.3f} in score"
            )
        if self.shapes_apart:
            note += f"; their shapes overlap by {1 - self.shapes_apart:.1%} or more"
        return Figure(name, [Panel(picture, *side) for side in zip(self.marks, self.titles, strict=True)], note)


def pair_answers(
    first: ShownAnswer, second: ShownAnswer, min_score: float = 0.0, *, by_shapes: bool = False
) -> Pairing:
    """A box is shown if it or its partner scores `min_score`, so that one near that line is no difference."""
    one, other = first.found, second.found
    partners, theirs = partners_in(other, one, by_shapes=by_shapes), np.full(len(other), -1)
    paired = np.flatnonzero(partners >= 0)
    theirs[partners[paired]] = paired
    paired = paired[np.maximum(one.scores[paired], other.scores[partners[paired]]) >= min_score]
    marks = _marks(first, partners < 0, paired, min_score), _marks(second, theirs < 0, partners[paired], min_score)
    return Pairing(
        (first.title, second.title),
        marks,
        unmatched=sum(map(len, marks)) - 2 * len(paired),
        pixels_apart=float(np.abs(one.boxes_xyxy[paired] - other.boxes_xyxy[partners[paired]]).max(initial=0)),
        scores_apart=float(np.abs(one.scores[paired] - other.scores[partners[paired]]).max(initial=0)),
        shapes_apart=_shapes_apart(one[paired], other[partners[paired]]),
    )


def _shapes_apart(one: Detections, other: Detections) -> float:
    if not one or one.shapes.name != other.shapes.name or one.shapes.name == NO_SHAPES.name:
        return 0.0
    return float(1 - np.nan_to_num(shape_overlap(one, other).diagonal()).min())


def _marks(answer: ShownAnswer, alone: Flags, paired: Integers, min_score: float) -> list[Mark]:
    found = answer.found
    boxes = np.hstack([found.boxes_xyxy[:, :2], found.boxes_xyxy[:, 2:] - found.boxes_xyxy[:, :2]]).tolist()
    kinds = {"only": np.flatnonzero(alone & (found.scores >= min_score)), "shared": paired}
    return [
        Mark(kind, answer.class_names[row], boxes[row], float(found.scores[row]), shape=found.shapes[[row]])
        for kind, rows in kinds.items()
        for row in rows
    ]
