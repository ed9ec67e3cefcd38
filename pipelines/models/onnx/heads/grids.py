"""The cells of a detector that has a row for each cell of a few feature maps."""

import math
from collections.abc import Sequence

import numpy as np

from dalidet.pipelines.models.onnx.heads import Array

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (8, 16, 32, 64, 128), (4, 8, 16, 32), (4,), (8,), (16,), (32,), (64,), (128,))


def cell_count(canvas_hw: tuple[int, int], stride: int) -> int:
    return math.prod(math.ceil(side / stride) for side in canvas_hw)


def strides_of(rows: int, canvas_hw: tuple[int, int]) -> tuple[int, ...]:
    """Of the feature maps that have this many cells in all; none if no usual ones do."""
    return next((one for one in _STRIDES if sum(cell_count(canvas_hw, stride) for stride in one) == rows), ())


def cells_of(strides: Sequence[int], canvas_hw: tuple[int, int], offset: float) -> Array:
    """(n, 3): each cell's column and line, both with `offset` added, and its stride."""
    grids = [(stride, [math.ceil(side / stride) for side in canvas_hw]) for stride in strides]
    cells = [(x + offset, y + offset, stride) for stride, grid_hw in grids for y, x in np.ndindex(*grid_hw)]
    return np.array(cells, np.float32)
