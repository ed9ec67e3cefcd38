"""The ways to write a box, arithmetic on `x1, y1, x2, y2` boxes, and the one matcher of them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

Boxes = NDArray[np.floating[Any]]
Measure = Callable[[Any, Any], NDArray[Any]]  # from n and m shapes to an (n, m) table, where higher is closer
_EITHER_SPELLING = BeforeValidator(lambda value: str(value).replace("normalized", "normalised"))
_XFirst = Literal["xyxy", "xywh", "cxcywh", "xyxy_normalised", "xywh_normalised", "cxcywh_normalised"]
BoxFormat = Annotated[_XFirst, _EITHER_SPELLING]
OutputBoxFormat = Annotated[Literal[_XFirst, "yxyx", "yxyx_normalised"], _EITHER_SPELLING]  # of a model's own boxes


def layout_of(box_format: OutputBoxFormat) -> tuple[str, bool]:
    """`xyxy`, `yxyx`, `xywh` or `cxcywh`, and whether the values run from 0 to 1."""
    layout, _, normalised = box_format.partition("_")
    return layout, bool(normalised)


def corners_of(boxes: Boxes, box_format: OutputBoxFormat, size_hw: tuple[int, int]) -> Boxes:
    """(n, 4) boxes as `x1, y1, x2, y2` in pixels of an image of `size_hw`."""
    layout, normalised = layout_of(box_format)
    if layout == "yxyx":
        boxes = boxes[:, [1, 0, 3, 2]]
    elif layout != "xyxy":
        corner = boxes[:, :2] - boxes[:, 2:] / 2 if layout == "cxcywh" else boxes[:, :2]
        boxes = np.hstack([corner, corner + boxes[:, 2:]])
    return boxes * np.array(size_hw[::-1] * 2, boxes.dtype) if normalised else boxes


def box_area(boxes: Boxes) -> Boxes:
    """0 for a box whose corners have crossed."""
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 0)
    return np.asarray(sides[:, 0] * sides[:, 1])


def intersection(first: Boxes, second: Boxes) -> Boxes:
    """Of each of `first` with one box, or with its own row of `second`."""
    return np.hstack([np.maximum(first[:, :2], second[..., :2]), np.minimum(first[:, 2:], second[..., 2:])])


def box_iou(first: Boxes, second: Boxes) -> Boxes:
    """The (n, m) intersection over union; 0 for two empty boxes."""
    width = np.minimum.outer(first[:, 2], second[:, 2]) - np.maximum.outer(first[:, 0], second[:, 0])
    height = np.minimum.outer(first[:, 3], second[:, 3]) - np.maximum.outer(first[:, 1], second[:, 1])
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    return np.asarray(shared / np.maximum(box_area(first)[:, None] + box_area(second) - shared, 1e-9))


def suppress(boxes: Boxes, classes: NDArray[Any], order: NDArray[Any], iou: float, limit: int) -> NDArray[np.int64]:
    """Greedy NMS by class: the indices that are kept of those in `order`, which has the best first."""
    kept: list[int] = []
    while len(order) and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(best)
        order = order[(classes[order] != classes[best]) | (box_iou(boxes[[best]], boxes[order])[0] <= iou)]
    return np.array(kept, int)


class BoxMatches(NamedTuple):
    overlap: NDArray[Any]  # (n, m), by the measure
    fits: NDArray[np.bool_]  # (n, m): which pairs may show one object

    def partners(self) -> NDArray[np.int64]:
        """One to one: each row in its turn takes the closest column that fits and is still free, or -1."""
        free, partners = np.where(self.fits, self.overlap, -np.inf), np.full(len(self.fits), -1)
        for row in np.flatnonzero(self.fits.any(axis=1)):
            column = free[row].argmax()
            if free[row, column] > -np.inf:
                partners[row], free[:, column] = column, -np.inf
        return partners


def match_boxes(
    first: Any, second: Any, *, allowed: NDArray[np.bool_] | bool = True, measure: Measure = box_iou, least: float = 0.5
) -> BoxMatches:
    """Two shapes fit if their `measure` is at least `least` and the (n, m) table `allowed` has the pair."""
    overlap = measure(first, second)
    return BoxMatches(overlap, allowed & (overlap >= least))
