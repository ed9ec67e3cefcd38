"""Oriented boxes: centre, width, height, and the radians by which the width turns from x towards y."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_iou
from dalidet.builds.card import Card, Skeleton
from dalidet.tasks.boxes import Arrays, Pair, Shapes, Sightings, Sketch, TensorTypes, plain

_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2  # clockwise on the screen
_TINY = 1e-9


@dataclass(frozen=True, eq=False)
class OrientedBoxes(Shapes):
    boxes: NDArray[np.float32]  # (n, 5). Unlike the upright boxes around them, they may reach past the picture
    read_from: NDArray[Any] | None = None  # (n, 4, 2): the rounded corners of JSON, which are written back unchanged

    name = "oriented"
    json_key = "polygon"
    tensor_names = ("ORIENTED_BOXES",)

    def __post_init__(self) -> None:
        if self.boxes.shape[1:] != (5,):
            raise ValueError(f"expected oriented boxes of shape (n, 5), not {self.boxes.shape}")

    @property
    def polygons(self) -> NDArray[Any]:
        """(n, 4, 2): the corners, clockwise from the one that is at the top left before the turn."""
        return polygons_of(self.boxes) if self.read_from is None else self.read_from

    @classmethod
    def tensors(cls, card: Card) -> TensorTypes:
        return {"ORIENTED_BOXES": ("float32", (card.max_detections, 5))}

    @classmethod
    def from_outputs(cls, outputs: Arrays, count: int) -> Self:
        return cls(outputs["ORIENTED_BOXES"][:count])

    def as_outputs(self) -> Arrays:
        return {"ORIENTED_BOXES": self.boxes}

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        polygons = np.array(values, float)
        return cls(boxes_of(polygons), polygons)

    def to_json(self) -> list[Any]:
        return list(plain(self.polygons, decimals=2))

    def add_to_supervision(self, detections: Any) -> None:
        detections.data["xyxyxyxy"] = self.polygons.astype(np.float32)  # its name for them

    def has_rows(self, count: int) -> bool:
        return len(self.boxes) == count

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.boxes[rows], None if self.read_from is None else self.read_from[rows])

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        return cls(np.concatenate([one.boxes for one in several]), np.concatenate([one.polygons for one in several]))

    def moved(self, scale_xy: Pair, shift_xy: Pair, size_hw: tuple[int, int]) -> Self:
        return type(self)(boxes_of(self.polygons * scale_xy + shift_xy))

    def overlap(self, others: Self, boxes: Boxes, other_boxes: Boxes) -> NDArray[Any]:
        return polygon_iou(self.boxes, others.boxes)

    def errors_against(self, others: Self, boxes: Boxes, cushion_px: float) -> NDArray[Any]:
        """The share of their area that only one of the two boxes has."""
        both = _area_in(self.polygons, others.boxes.astype(float))
        either = _area(self.polygons) + _area(others.polygons) - both
        return np.asarray((either - both) / (either + cushion_px**2)).clip(0, 1)

    def overlap_within(self, others: Self, window: Boxes, of_boxes: NDArray[Any]) -> NDArray[Any]:
        centre, reach = (window[:2] + window[2:]) / 2, (window[2:] - window[:2]) / 2
        first, second = (_pressed(one.polygons - centre, reach) + centre for one in (self, others))
        table, (rows, columns) = np.zeros(of_boxes.shape), np.nonzero(of_boxes)
        shared = _area_in(first[rows], others.boxes[columns].astype(float))
        table[rows, columns] = shared / np.maximum(_area(first)[rows] + _area(second)[columns] - shared, _TINY)
        return table

    def joined(self, sightings: Sightings) -> Self:
        """That of the best view that holds the whole object, or else the smallest box around the pieces."""
        if sightings.is_cut.all():
            return type(self)(_around(self.polygons.reshape(-1, 2), self.boxes))
        return self[[sightings.is_cut.argmin()]]

    def boxes_around(self, voted: Boxes) -> Boxes:
        return hulls_of(self.boxes)

    def sketches(self, skeleton: Skeleton | None, tolerance_px: float) -> Iterator[Sketch]:
        return (Sketch([polygon]) for polygon in self.polygons)


def polygons_of(boxes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(boxes[:, None, :2] + (_CORNERS * boxes[:, None, 2:4]) @ _axes(boxes))


def boxes_of(polygons: NDArray[Any]) -> NDArray[np.float32]:
    """From (n, 4, 2) corners in their order around each box. The first two give its width and its angle."""
    first, second, third, fourth = polygons.swapaxes(0, 1)
    along, across = (second - first + third - fourth) / 2, (fourth - first + third - second) / 2
    sides = np.hypot(*along.T), np.hypot(*across.T)
    return np.column_stack([polygons.mean(axis=1), *sides, np.arctan2(along[:, 1], along[:, 0])]).astype(np.float32)


def hulls_of(boxes: NDArray[Any]) -> NDArray[np.float32]:
    """(n, 4): the upright box around each."""
    polygons = polygons_of(boxes)
    return np.hstack([polygons.min(axis=1), polygons.max(axis=1)]).astype(np.float32)


def polygon_iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """The exact (n, m) intersection over union of oriented boxes."""
    table = np.zeros((len(first), len(second)))
    near = np.nonzero(box_iou(hulls_of(first), hulls_of(second)))
    ones, others = first[near[0]].astype(float), second[near[1]].astype(float)
    shared = _area_in(polygons_of(ones), others)
    table[near] = shared / np.maximum(ones[:, 2:4].prod(axis=1) + others[:, 2:4].prod(axis=1) - shared, _TINY)
    return table


def _axes(boxes: NDArray[Any]) -> NDArray[Any]:
    """(n, 2, 2): the directions of each box's width and height."""
    cos, sin = np.cos(boxes[:, 4].astype(float)), np.sin(boxes[:, 4].astype(float))
    return np.column_stack([cos, sin, -sin, cos]).reshape(-1, 2, 2)


def _around(points: NDArray[Any], pieces: NDArray[Any]) -> NDArray[np.float32]:
    """(1, 5): the smallest box that holds the points, at the angle of one of the pieces."""
    axes = _axes(pieces)
    turned = points @ axes.swapaxes(1, 2)
    low, high = turned.min(axis=1), turned.max(axis=1)
    best = (high - low).prod(axis=1).argmin()
    return np.array([[*(low + high)[best] / 2 @ axes[best], *(high - low)[best], pieces[best, 4]]], np.float32)


def _area_in(polygons: NDArray[Any], boxes: NDArray[Any]) -> NDArray[Any]:
    """Of each of (k, corners, 2) polygons, inside its own row of the oriented boxes."""
    return _area(_pressed((polygons - boxes[:, None, :2]) @ _axes(boxes).swapaxes(1, 2), boxes[:, None, 2:4] / 2))


def _pressed(corners: NDArray[Any], reach: NDArray[Any]) -> NDArray[Any]:
    """The outlines of (k, corners, 2) polygons, pressed into the upright rectangles from `-reach` to `reach`.

    An outline then bends only where it crossed the line of a side, and encloses the area that was inside.
    """
    edges = np.roll(corners, -1, axis=1) - corners
    crossings = [(side - corners) / np.where(edges == 0, _TINY, edges) for side in (-reach, reach)]
    shares = np.sort(np.dstack([np.zeros_like(corners[..., :1]), *crossings]).clip(0, 1), axis=2)
    outline = corners[:, :, None] + shares[..., None] * edges[:, :, None]
    return np.asarray(outline.reshape(-1, 5 * corners.shape[1], 2).clip(-reach, reach))


def _area(outline: NDArray[Any]) -> NDArray[Any]:
    following = np.roll(outline, -1, axis=1)
    return np.asarray(np.abs((outline[..., 0] * following[..., 1] - outline[..., 1] * following[..., 0]).sum(1)) / 2)
