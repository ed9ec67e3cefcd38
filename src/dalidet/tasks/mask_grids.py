"""Masks as the server sends them: for each, a grid of logits over its box. docs/tasks.md describes the tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.tasks.boxes import Pair
from dalidet.tasks.run_lengths import Edges, without_empty_runs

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

    def edges(self, size_hw: tuple[int, int]) -> list[Edges]:
        """Those of each mask, which has the pixels that start inside its box and have a logit above 0 at their centre.

        No pixels are made, since a replay has millions of masks. Down a column of pixels the logit is linear from one
        row of the grid to the next, so the place where its sign changes is worked out, for all masks at once.
        """
        if not len(self):
            return []
        height, width = size_hw
        crops = np.ceil(self.crops).clip(0, size_hw[::-1] * 2).astype(int)
        each = list(self._columns(crops))
        logits, starts = np.concatenate(each), np.cumsum([0, *map(len, each)])
        is_inside = logits > 0
        at = np.flatnonzero(is_inside[1:] != is_inside[:-1])
        owner = np.repeat(np.arange(len(self)), np.diff(at.searchsorted(starts)))
        left, top, bottom = (crops[:, side][owner] for side in (0, 1, 3))
        rows, y, step_y = self.table[:, 1].astype(int)[owner], self.table[:, 4][owner], self.table[:, 6][owner]
        column, row = np.divmod(at - starts[owner], rows + 2)
        above, below = logits[at].astype(float), logits[at + 1]
        crossing = (row - 1 + above / (above - below)) * step_y + y - 0.5  # as the number of a pixel
        pixel = np.where(above > 0, np.ceil(crossing), np.floor(crossing) + 1).astype(int)
        pixel = np.where(row == 0, top, np.where(row == rows, bottom, pixel.clip(top, bottom)))
        apart = height * width + 1  # so that the places of all masks are in one order
        places = without_empty_runs(np.maximum.accumulate(owner * apart + (left + column) * height + pixel))
        return np.split(places % apart, places.searchsorted(np.arange(1, len(self)) * apart))

    def _columns(self, crops: NDArray[Any]) -> Iterator[NDArray[np.float32]]:
        """For each mask: each column of pixels in turn, with its logit at each row of the grid and a 0 at both ends."""
        placings = self.table[:, [3, 5]].tolist()
        for grid, (x, step_x), (left, _, right, _) in zip(self._grids(), placings, crops.tolist(), strict=True):
            framed = np.zeros((grid.shape[1], grid.shape[0] + 2), np.float32)
            framed[:, 1:-1] = grid.T
            yield _between_rows(framed, (np.arange(left, right) + (0.5 - x)) / step_x).ravel()

    def _grids(self) -> Iterator[NDArray[np.int8]]:
        for start, rows, columns in self.table[:, :3].astype(int).tolist():
            yield self.logits[start : start + rows * columns].reshape(rows, columns)


def _between_rows(grid: NDArray[np.float32], places: NDArray[Any]) -> NDArray[np.float32]:
    """Linear interpolation at fractional row numbers. The first and last rows go on for ever."""
    places = np.minimum(np.maximum(places, 0), len(grid) - 1)
    below = places.astype(np.intp)
    first, values = grid.take(below, axis=0), grid.take(below + 1, axis=0, mode="clip")
    values -= first
    values *= (places - below).astype(np.float32)[:, None]
    values += first
    return values
