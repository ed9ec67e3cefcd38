"""Arithmetic on `x1, y1, x2, y2` boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.floating[Any]]


def overlaps(first: Boxes, second: Boxes) -> Boxes:
    """The (n, m) intersection over union; 0 for two empty boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-9))


def pair_up(fit: NDArray[Any]) -> NDArray[np.int64]:
    """For each row in turn, the free column that fits it best, or -1. A fit of 0 is none."""
    free, partners = np.array(fit, float), np.full(len(fit), -1)
    for row in np.flatnonzero(free.any(axis=1)):
        if free[row, column := free[row].argmax()] > 0:
            partners[row], free[:, column] = column, 0
    return partners
