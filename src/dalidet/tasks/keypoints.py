"""Keypoints: the same points for each object, as x, y and a score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_area
from dalidet.builds.card import Card, Skeleton
from dalidet.tasks.boxes import Arrays, Pair, Shapes, Sightings, Sketch, TensorTypes, plain

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_FACE = ((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6))
_TRUNK = ((5, 6), (5, 11), (6, 12), (11, 12))
_LIMBS = ((5, 7), (7, 9), (6, 8), (8, 10), (11, 13), (13, 15), (12, 14), (14, 16))
COCO_SKELETON = Skeleton(
    points=17,
    names=("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right"))),
    edges=(*_FACE, *_TRUNK, *_LIMBS),
)
COCO_SIGMAS = (0.026, *np.repeat([0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089], 2).tolist())
VISIBLE = 0.5  # the score from which a point is drawn, or becomes a label
_AT_A_SEAM = 0.001  # of a view's say
AREA_PER_BOX = 0.53  # the share of its box that a person fills in COCO, for objects whose own area is unknown


@dataclass(frozen=True, eq=False)
class Keypoints(Shapes):
    points: NDArray[np.float32]  # (n, points, 3)

    name = "keypoints"
    json_key = "keypoints"
    tensor_names = ("KEYPOINTS",)

    def __post_init__(self) -> None:
        if self.points.shape[2:] != (3,):
            raise ValueError(f"expected keypoints of shape (n, points, 3), not {self.points.shape}")

    @classmethod
    def tensors(cls, card: Card) -> TensorTypes:
        assert card.skeleton
        return {"KEYPOINTS": ("float32", (card.max_detections, card.skeleton.points, 3))}

    @classmethod
    def from_outputs(cls, outputs: Arrays, count: int) -> Self:
        return cls(outputs["KEYPOINTS"][:count])

    def as_outputs(self) -> Arrays:
        return {"KEYPOINTS": self.points}

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        return cls(np.array(values, np.float32))

    def to_json(self) -> list[Any]:
        rounded = np.dstack([self.points[..., :2].astype(float).round(2), self.points[..., 2]])
        return list(plain(rounded, decimals=5))

    def add_to_supervision(self, detections: Any) -> None:
        detections.data["keypoints"] = self.points.copy()

    def has_rows(self, count: int) -> bool:
        return len(self.points) == count

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.points[rows])

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        return cls(np.concatenate([one.points for one in several]))

    def moved(self, scale_xy: Pair, shift_xy: Pair, size_hw: tuple[int, int]) -> Self:
        return type(self)((self.points * [*scale_xy, 1] + [*shift_xy, 0]).astype(np.float32))

    def overlap(self, others: Self, boxes: Boxes, other_boxes: Boxes) -> NDArray[Any]:
        return similarity(self.points, others.points, AREA_PER_BOX * box_area(other_boxes))

    def errors_against(self, others: Self, boxes: Boxes, cushion_px: float) -> NDArray[Any]:
        """The worst point's distance, as a share of half the box and times its score, or half a score's change."""
        reach = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, keepdims=True) / 2 + cushion_px
        apart, scores = self.points - others.points, np.maximum(self.points, others.points)[..., 2]
        errors = np.maximum(np.hypot(apart[..., 0], apart[..., 1]) / reach * scores, np.abs(apart[..., 2]) / 2)
        return np.asarray(errors.max(axis=1).clip(0, 1))

    def overlap_within(self, others: Self, window: Boxes, of_boxes: NDArray[Any]) -> NDArray[Any]:
        """Half goes by the boxes, since a seam may leave few points, and all of it where the two share none."""
        first, second = (_inside(one.points, window) & (one.points[..., 2] >= VISIBLE) for one in (self, others))
        counted = first[:, None] & second
        spread = 8 * np.square(default_sigmas(self.points.shape[1])) * _areas(others.points)[:, None]
        alike = np.exp(-np.square(self.points[:, None, :, :2] - others.points[..., :2]).sum(axis=3) / spread)
        of_points = (alike * counted).sum(axis=2) / np.maximum(counted.sum(axis=2), 1)
        return np.where(counted.any(axis=2), (of_points + of_boxes) / 2, of_boxes)

    def joined(self, sightings: Sightings) -> Self:
        """Each point comes from the view that is surest of it. At a seam it may only have been pushed into the tile."""
        is_shown = _inside(self.points, sightings.windows[:, None])
        best = (sightings.say[:, None] * self.points[..., 2] * np.where(is_shown, 1, _AT_A_SEAM)).argmax(axis=0)
        return type(self)(self.points[best, np.arange(len(best))][None])

    def sketches(self, skeleton: Skeleton | None, tolerance_px: float) -> Iterator[Sketch]:
        """Every second point is white, so that swapped sides show. In COCO those are a person's left."""
        edges = np.array(skeleton.edges if skeleton and skeleton.points == self.points.shape[1] else (), int)
        for points in self.points:
            places, is_shown = points[:, :2], points[:, 2] >= VISIBLE
            even, odd = (places[first::2][is_shown[first::2]].tolist() for first in (0, 1))
            yield Sketch(lines=[places[edge] for edge in edges if is_shown[edge].all()], dots=even, white_dots=odd)


def _inside(points: NDArray[Any], windows: Boxes) -> NDArray[np.bool_]:
    return np.asarray(((points[..., :2] >= windows[..., :2]) & (points[..., :2] <= windows[..., 2:])).all(axis=-1))


def _areas(points: NDArray[Any]) -> NDArray[Any]:
    """Of the rectangle around each object's points."""
    return np.asarray(np.ptp(points[..., :2], axis=1).clip(1).prod(axis=1))


def mirror_of(skeleton: Skeleton) -> list[int]:
    """For each point, the one that takes its place in a mirror, going by `left` and `right` in their names."""
    names = [name.lower() for name in skeleton.names] or list(map(str, range(skeleton.points)))
    twins = (name.replace("left", "right") if "left" in name else name.replace("right", "left") for name in names)
    return [names.index(twin) if twin != names[own] and twin in names else own for own, twin in enumerate(twins)]


def default_sigmas(points: int) -> tuple[float, ...]:
    """COCO's for 17 points, and otherwise equal ones, as Ultralytics validates with."""
    return COCO_SIGMAS if points == len(COCO_SIGMAS) else (1 / points,) * points


def similarity(
    found: NDArray[Any], wanted: NDArray[Any], areas: NDArray[Any], sigmas: Sequence[float] | None = None
) -> NDArray[Any]:
    """COCO's (n, m) object keypoint similarity, over the points of `wanted` whose third value is above 0."""
    spread = 8 * np.square(sigmas or default_sigmas(wanted.shape[1])) * np.maximum(areas, 1e-9)[:, None]
    distances = np.square(found[:, None, :, :2] - wanted[..., :2]).sum(axis=3)
    counted = wanted[..., 2] > 0
    return np.asarray((np.exp(-distances / spread) * counted).sum(axis=2) / np.maximum(counted.sum(axis=1), 1))
