"""COCO's run lengths, to and from the part of a picture that holds a mask. Neither way makes the whole picture."""

from typing import NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray

Edges = NDArray[np.int64]  # where a mask's runs start and end, as numbers of pixels that go down each column in turn


class Patch(NamedTuple):
    """A rectangle inside the picture, outside which the mask is empty."""

    left: int
    top: int
    pixels: NDArray[np.bool_]  # (height, width)

    @property
    def region(self) -> tuple[slice, slice]:
        """Its rows and columns in the picture."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def encode(patch: Patch, size_hw: tuple[int, int]) -> str:
    """The `counts` that pycocotools would write."""
    height, (rows, columns) = size_hw[0], patch.pixels.shape
    framed = np.zeros((columns, rows + 2), bool)
    framed[:, 1:-1] = patch.pixels.T
    column, row = np.divmod(np.flatnonzero(framed[:, 1:] != framed[:, :-1]), rows + 1)
    edges = (column + patch.left) * height + row + patch.top
    return counts_of(without_empty_runs(edges) if rows == height else edges, size_hw)  # a run may span columns


def without_empty_runs(edges: Edges) -> Edges:
    """Two edges at one place cancel each other."""
    firsts = np.flatnonzero(np.diff(edges, prepend=-1))
    return np.asarray(edges[firsts[np.diff(firsts, append=len(edges)) % 2 == 1]])


def counts_of(edges: Edges, size_hw: tuple[int, int]) -> str:
    """As `encode`, from edges that are all different."""
    height, width = size_hw
    bounds = np.concatenate([[0], edges[edges < height * width], [height * width]])
    return hotcoco.mask.rle_to_string({"size": [height, width], "counts": (bounds[1:] - bounds[:-1]).tolist()})


def decode(counts: str, height: int) -> Patch:
    """The smallest patch that holds the mask."""
    return patch_of(np.cumsum(_lengths(counts)), height)


def patch_of(edges: Edges, height: int) -> Patch:
    """As `decode`, from the edges."""
    starts, ends = edges[: len(edges) // 2 * 2].reshape(-1, 2).T
    starts, ends = starts[ends > starts], ends[ends > starts]
    if not len(starts):
        return Patch(0, 0, np.zeros((0, 0), bool))
    (first_column, first_row), (last_column, last_row) = np.divmod(starts, height), np.divmod(ends - 1, height)
    top, bottom = (0, height) if (first_column < last_column).any() else (first_row.min(), last_row.max() + 1)
    left, rows, columns = first_column[0], bottom - top, last_column[-1] + 1 - first_column[0]
    inside = (first_column - left) * rows + first_row - top
    lengths = np.diff(np.column_stack([inside, inside + ends - starts]).ravel(), prepend=0, append=rows * columns)
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Patch(int(left), int(top), pixels.reshape(columns, rows).T)


def _lengths(counts: str) -> NDArray[np.int64]:
    """Each character holds five bits of a signed number, and a sixth that says whether more follow."""
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes & 32 == 0)
    sizes = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - sizes
    values = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(firsts, sizes)), firsts)
    values -= (codes[lasts] >> 4 & 1) << 5 * sizes
    for start in (1, 2):  # from the fourth on, a number is the difference from the one two before it
        values[start::2] = values[start::2].cumsum()
    return np.asarray(values)
