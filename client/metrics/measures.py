"""How each task is scored. A measure holds the shapes of many images as one array, with a row for each object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.builds.card import TaskName
from dalidet.data.shards.shapes import ShapeLabels
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes
from dalidet.tasks.keypoints import Keypoints, default_sigmas, similarity
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, polygon_iou

Rows = NDArray[Any]
Notes = Mapping[str, Any]

_CORNER_PAIRS = np.triu_indices(4, 1)


@dataclass(frozen=True)
class Measure:
    """That of boxes, which have no rows beside the tables' own."""

    task: ClassVar[TaskName] = "boxes"
    key: ClassVar[str] = "ap"  # in metrics.json
    title: ClassVar[str] = "AP"
    overlap_name: ClassVar[str] = "IoU"
    iou_type: ClassVar[str] = "bbox"  # hotcoco's
    limit: ClassVar[int] = 100  # the detections that count, of each class in an image
    at_once: ClassVar[int] = 300_000  # detections that hotcoco is given, for about 100 MB of its memory
    alike: ClassVar[float] = 0.9  # the overlap of two answers that differ only by rounding

    @classmethod
    def for_labels(cls, labels: Sequence[ShapeLabels]) -> Self:
        return cls()

    def misfit(self, found: Any, notes: Notes) -> str | None:
        """Why an image's shapes cannot be measured against the labels in its `notes`."""
        return None

    def found_rows(self, found: Any) -> Rows:
        """From the task's `Shapes`."""
        raise NotImplementedError

    def truth_rows(self, shapes: Sequence[Any], boxes_xywh: Rows, notes: Notes) -> Rows:
        """From one image's `ShapeLabels["shapes"]`, where None is an object with only a box."""
        raise NotImplementedError

    def shapes_of(self, rows: Rows) -> Shapes:
        """Of one or more rows of one image."""
        return NO_SHAPES

    def are_objects(self, truth: Rows) -> NDArray[np.bool_]:
        """The others are neither missed nor false."""
        return np.ones(len(truth), bool)

    def coco_fields(self, rows: Rows, *, of_labels: bool) -> list[dict[str, Any]]:
        """What each row adds to its annotation or result, for hotcoco and in the files."""
        raise NotImplementedError

    def configure(self, params: hotcoco.Params) -> None:
        pass

    def overlap(self, found: Rows, truth: Rows, areas: Rows) -> Rows:
        """The (n, m) table that the AP goes by. `areas` are those of `truth`."""
        raise NotImplementedError


class MaskMeasure(Measure):
    """A row is the picture's height and width, and the text of the run lengths."""

    task, key, title, iou_type, at_once = "masks", "ap_mask", "Mask AP", "segm", 50_000

    def misfit(self, found: Masks, notes: Notes) -> str | None:
        return None if list(found.size_hw) == _size_hw(notes) else "the labels are for pictures of another size"

    def found_rows(self, found: Masks) -> Rows:
        return _mask_rows(list(found.size_hw), [one["counts"] for one in found.run_lengths()])

    def truth_rows(self, shapes: Sequence[Any], boxes_xywh: Rows, notes: Notes) -> Rows:
        """An object with only a box is that rectangle, as Ultralytics converts it."""
        size_hw, counts = _size_hw(notes), []
        for shape, corners in zip(shapes, _corners(boxes_xywh).tolist(), strict=True):
            if isinstance(shape, dict):
                counts.append(shape["counts"])
            else:
                parts = hotcoco.mask.frPyObjects(shape or [corners], *size_hw)
                counts.append(hotcoco.mask.merge(parts)["counts"].decode())
        return _mask_rows(size_hw, counts)

    def shapes_of(self, rows: Rows) -> Shapes:
        return Masks(tuple(rows[0, 0]), rows[:, 1])

    def coco_fields(self, rows: Rows, *, of_labels: bool) -> list[dict[str, Any]]:
        return [{"segmentation": one} for one in _run_lengths(rows)]

    def overlap(self, found: Rows, truth: Rows, areas: Rows) -> Rows:
        return hotcoco.primitives.mask_iou(_run_lengths(found), _run_lengths(truth), [False] * len(truth))


@dataclass(frozen=True)
class KeypointMeasure(Measure):
    """A row is (points, 3)."""

    sigmas: tuple[float, ...] = ()

    task, key, title, iou_type = "keypoints", "ap_keypoints", "Keypoint AP", "keypoints"
    overlap_name, limit, at_once, alike = "OKS", 20, 30_000, 0.98

    @classmethod
    def for_labels(cls, labels: Sequence[ShapeLabels]) -> Self:
        return cls(_sigmas_of(labels[0]) if labels else ())

    def misfit(self, found: Keypoints, notes: Notes) -> str | None:
        given, labelled = found.points.shape[1], notes["shapes"]["points"]
        if given != labelled:
            return f"the model gives {given} points for an object, and the labels have {labelled}"
        return None if _sigmas_of(notes["shapes"]) == self.sigmas else "the shards have different sigmas"

    def found_rows(self, found: Keypoints) -> Rows:
        return np.nan_to_num(found.points)

    def truth_rows(self, shapes: Sequence[Any], boxes_xywh: Rows, notes: Notes) -> Rows:
        points = len(self.sigmas)
        return np.array([shape or [0] * 3 * points for shape in shapes], float).reshape(-1, points, 3)

    def shapes_of(self, rows: Rows) -> Shapes:
        return Keypoints(rows.astype(np.float32))

    def are_objects(self, truth: Rows) -> NDArray[np.bool_]:
        return np.asarray((truth[..., 2] > 0).any(axis=1))

    def coco_fields(self, rows: Rows, *, of_labels: bool) -> list[dict[str, Any]]:
        fields = [{"keypoints": one.ravel().tolist()} for one in _as_written(rows)]
        if not of_labels:
            return fields
        counts = (rows[..., 2] > 0).sum(axis=1).tolist()
        return [one | {"num_keypoints": count} for one, count in zip(fields, counts, strict=True)]

    def configure(self, params: hotcoco.Params) -> None:
        params.kpt_oks_sigmas = list(self.sigmas)

    def overlap(self, found: Rows, truth: Rows, areas: Rows) -> Rows:
        return similarity(_as_written(found), _as_written(truth), areas, self.sigmas)


class OrientedMeasure(Measure):
    """A row is a centre, a width, a height and an angle. Every detection counts, as in DOTA's own scoring."""

    task, key, title, iou_type = "oriented", "ap_oriented", "Oriented AP", "obb"
    limit, at_once = 1_000_000, 100_000

    def found_rows(self, found: OrientedBoxes) -> Rows:
        return np.nan_to_num(found.boxes)

    def truth_rows(self, shapes: Sequence[Any], boxes_xywh: Rows, notes: Notes) -> Rows:
        corners = [shape or upright for shape, upright in zip(shapes, _corners(boxes_xywh).tolist(), strict=True)]
        return smallest_rectangles(np.reshape(corners, (-1, 4, 2)))

    def shapes_of(self, rows: Rows) -> Shapes:
        return OrientedBoxes(rows.astype(np.float32))

    def coco_fields(self, rows: Rows, *, of_labels: bool) -> list[dict[str, Any]]:
        return [{"obb": one} for one in _as_written(rows).tolist()]

    def overlap(self, found: Rows, truth: Rows, areas: Rows) -> Rows:
        return polygon_iou(_as_written(found), _as_written(truth))


BOXES = Measure()
_ALL: list[type[Measure]] = [Measure, MaskMeasure, KeypointMeasure, OrientedMeasure]
MEASURES = {one.task: one for one in _ALL}


def smallest_rectangles(corners: Rows) -> Rows:
    """Around each of (n, 4, 2) corners, which people seldom click as an exact rectangle."""
    points = corners[..., 0] + 1j * corners[..., 1]
    angles = np.angle(points[:, _CORNER_PAIRS[1]] - points[:, _CORNER_PAIRS[0]])  # a side lies along one of these
    turned = points[:, None] * np.exp(-1j * angles)[..., None]
    low, high = (end(turned.real, axis=2) + 1j * end(turned.imag, axis=2) for end in (np.min, np.max))
    best = np.arange(len(points)), ((high - low).real * (high - low).imag).argmin(axis=1)
    centres, sizes = (low + high)[best] / 2 * np.exp(1j * angles[best]), (high - low)[best]
    return np.column_stack([centres.real, centres.imag, sizes.real, sizes.imag, angles[best]])


def _as_written(rows: Rows) -> Rows:
    """Rounded, so that the files score exactly as the tables do."""
    return rows.astype(float).round(4)


def _corners(boxes_xywh: Rows) -> Rows:
    left, top, width, height = boxes_xywh.T
    return np.column_stack([left, top, left + width, top, left + width, top + height, left, top + height])


def _size_hw(notes: Notes) -> list[int]:
    """A sample that could not be read has none, and no detections either."""
    return [notes.get("height", 1), notes.get("width", 1)]


def _mask_rows(size_hw: list[int], counts: Sequence[str]) -> Rows:
    rows = np.empty((len(counts), 2), object)
    rows[:, 0].fill(size_hw)
    rows[:, 1] = counts
    return rows


def _run_lengths(rows: Rows) -> list[dict[str, Any]]:
    return [{"size": size_hw, "counts": counts} for size_hw, counts in rows.tolist()]


def _sigmas_of(labels: ShapeLabels) -> tuple[float, ...]:
    return tuple(labels.get("sigmas") or default_sigmas(labels["points"]))
