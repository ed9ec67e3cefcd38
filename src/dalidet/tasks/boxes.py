"""The first task, boxes alone. Its class also says what every other task must give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_iou
from dalidet.builds.card import Card, Skeleton, TaskName
from dalidet.tasks.outlines import Points
from dalidet.tasks.run_lengths import Patch

Arrays = Mapping[str, NDArray[Any]]
Pair = tuple[float, float]
TensorTypes = Mapping[str, tuple[str, tuple[int, ...]]]  # by name: NumPy's type, and the shape for one image


class Sketch(NamedTuple):
    """What a picture shows of one shape, in its pixels. Without rings, the box is shown too."""

    rings: Sequence[Points] = ()
    lines: Sequence[Points] = ()
    dots: Sequence[Sequence[float]] = ()
    white_dots: Sequence[Sequence[float]] = ()
    tinted: Patch | None = None


class Sightings(NamedTuple):
    """How the views of a tiled picture saw one object. Each has a row, and the one with the most say is first."""

    say: NDArray[Any]
    is_cut: NDArray[np.bool_]  # by a seam
    windows: Boxes  # what each view shows, less a margin at its seams
    hull: Boxes  # (4,): the box around all their boxes


class Shapes:
    """What the rows of one `Detections` have beside their boxes, in the picture's pixels. For boxes that is nothing."""

    name: ClassVar[TaskName] = "boxes"
    json_key: ClassVar[str] = ""  # in a detection's JSON
    tensor_names: ClassVar[tuple[str, ...]] = ()  # all that `from_outputs` may read; the first is always there

    @classmethod
    def tensors(cls, card: Card) -> TensorTypes:
        """What the server sends beside BOXES, SCORES, CLASSES and COUNT."""
        return {}

    @classmethod
    def from_outputs(cls, outputs: Arrays, count: int) -> Self:
        """From the server's tensors for one image, or from `as_outputs`."""
        return cls()

    def as_outputs(self) -> Arrays:
        return {}

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        return cls()

    def to_json(self) -> list[Any]:
        """Each row's value under `json_key`."""
        return []

    def add_to_supervision(self, detections: Any) -> None:
        """Gives a `supervision.Detections` of the same rows a copy of the shapes."""

    def has_rows(self, count: int) -> bool:
        return True

    def __getitem__(self, rows: Any) -> Self:
        """By a mask, indices or a slice."""
        return self

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        return several[0]

    def compact(self) -> Self:
        """The same shapes, in the form that is best for holding those of many images."""
        return self

    def moved(self, scale_xy: Pair, shift_xy: Pair, size_hw: tuple[int, int]) -> Self:
        """In a picture of `size_hw`, where each point lies at `point * scale_xy + shift_xy`. Scales are positive."""
        return self

    def overlap(self, others: Self, boxes: Boxes, other_boxes: Boxes) -> NDArray[Any]:
        """The task's (n, m) measure, from 0 for unrelated objects to 1 for equal ones."""
        return box_iou(boxes, other_boxes)

    def errors_against(self, others: Self, boxes: Boxes, cushion_px: float) -> NDArray[Any]:
        """How far each row is from the same row of `others`, from 0 to 1. An object counts as `cushion_px` larger."""
        return np.zeros(len(boxes))

    def overlap_within(self, others: Self, window: Boxes, of_boxes: NDArray[Any]) -> NDArray[Any]:
        """As `overlap`, of the parts inside the window that two tiles share. `of_boxes` is the boxes' IoU there."""
        return of_boxes

    def joined(self, sightings: Sightings) -> Self:
        """One row, from these shapes of one object."""
        return self[:1]

    def boxes_around(self, voted: Boxes) -> Boxes:
        """The boxes of joined objects, where the shapes decide them."""
        return voted

    def sketches(self, skeleton: Skeleton | None, tolerance_px: float) -> Iterator[Sketch]:
        """One for each row, or none at all. Detail that is finer than `tolerance_px` may be left out."""
        return iter(())


def plain(column: NDArray[Any], *, decimals: int) -> Any:
    """As lists of Python's own values. JSON has no NaN or infinity, so those become None."""
    if column.dtype.kind != "f":
        return column.tolist()
    values, finite = column.astype(float).round(decimals), np.isfinite(column)
    return (values if finite.all() else np.where(finite, values, None)).tolist()  # type: ignore[call-overload]
