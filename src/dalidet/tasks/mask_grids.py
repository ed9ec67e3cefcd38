"""Masks as the server sends them: for each, a grid of logits over its box. docs/tasks.md describes the tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.tasks.boxes import Pair
from dalidet.tasks.run_lengths import Patch

GRID_FIELDS = ("start", "rows", "columns", "x", "y", "step_x", "step_y")  # x and y are of the first sample


@dataclass(frozen=True, eq=False)
class Grids:
    logits: NDArray[np.int8]  # all the grids, one after another
    table: NDArray[Any]  # (n, 7), see GRID_FIELDS
    crops: NDArray[Any]  # (n, 4): the boxes outside which the masks are empty

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.logits, self.table[rows], self.crops[rows])

    @property
    def used_logits(self) -> NDArray[np.int8]:
        """Without those after the last grid."""
        starts, rows, columns = self.table[:, :3].astype(int).T
        return self.logits[: (starts + rows * columns).max(initial=0)]

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        """The result holds only the logits that its rows use."""
        grids = [grid.ravel() for one in several for grid in one._grids()]
        table = np.concatenate([one.table for one in several], dtype=float)
        table[:, 0] = np.cumsum([0, *map(len, grids)])[:-1]
        logits = np.concatenate([np.zeros(0, np.int8), *grids])
        return cls(logits, table, np.concatenate([one.crops for one in several]))

    def moved(self, scale_xy: Pair, shift_xy: Pair) -> Self:
        table = self.table * [1, 1, 1, *scale_xy, *scale_xy] + [0, 0, 0, *shift_xy, 0, 0]
        return type(self)(self.logits, table, np.ceil(self.crops) * [*scale_xy, *scale_xy] + [*shift_xy, *shift_xy])

    def patches(self, size_hw: tuple[int, int]) -> Iterator[Patch]:
        """A pixel belongs to a mask if it starts inside the box, and the logit at its centre is above 0."""
        crops = np.ceil(self.crops).clip(0, size_hw[::-1] * 2).astype(int).tolist()
        for grid, placing, crop in zip(self._grids(), self.table[:, 3:].tolist(), crops, strict=True):
            (x, y, step_x, step_y), (left, top, right, bottom) = placing, crop
            tall = _between_rows(grid.astype(np.float32), (np.arange(top, bottom) + (0.5 - y)) / step_y)
            columns = _between_rows(np.ascontiguousarray(tall.T), (np.arange(left, right) + (0.5 - x)) / step_x)
            yield Patch(left, top, (columns > 0).T)

    def _grids(self) -> Iterator[NDArray[np.int8]]:
        for start, rows, columns in self.table[:, :3].astype(int).tolist():
            yield self.logits[start : start + rows * columns].reshape(rows, columns)


def _between_rows(grid: NDArray[np.float32], places: NDArray[Any]) -> NDArray[np.float32]:
    """Linear interpolation at fractional row numbers. The first and last rows go on for ever."""
    places = np.minimum(np.maximum(places, 0), len(grid) - 1)
    below = places.astype(np.intp)
    slopes = np.zeros_like(grid)
    np.subtract(grid[1:], grid[:-1], out=slopes[:-1])
    values = slopes[below]
    values *= (places - below).astype(np.float32)[:, None]
    values += grid[below]
    return values
