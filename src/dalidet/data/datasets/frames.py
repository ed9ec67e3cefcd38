"""Brings a picture's labels from the frame of their annotations into pixels of the upright picture."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.data.datasets.dataset import Picture
from dalidet.tasks.run_lengths import Patch

_SLACK = 2  # pixels


@dataclass(frozen=True)
class LabelFrame:
    size_hw: tuple[int, int]  # of the upright picture
    orientation: int | None  # EXIF's, from 5 to 8, for annotations that were made before that turn
    normalised: bool

    @classmethod
    def of(cls, picture: Picture, size_hw: tuple[int, int], orientation: int) -> Self:
        """`orientation` counts only for annotations that declare the sideways size that the file is stored at."""
        (height, width), declared = size_hw, picture.declared_hw or size_hw
        is_as_stored = declared == (width, height) != size_hw and orientation >= 5
        if not (declared == size_hw or is_as_stored or picture.normalised):
            theirs = f"{declared[1]} x {declared[0]}"
            raise ValueError(f"it is {width} x {height} pixels, but its annotations are for {theirs}")
        return cls(size_hw, orientation if is_as_stored else None, picture.normalised)

    @property
    def labelled_hw(self) -> tuple[int, int]:
        return self.size_hw[::-1] if self.orientation else self.size_hw

    def boxes(self, picture: Picture) -> NDArray[np.float64]:
        corners = np.array([box.xyxy for box in picture.boxes], np.float64).reshape(-1, 2, 2)
        if self.normalised:
            corners *= self.labelled_hw[::-1]
        if self.orientation and (corners[:, 1] > np.add(self.labelled_hw[::-1], _SLACK)).any():
            raise ValueError("its annotations give the size before its EXIF turn, but boxes that do not fit that size")
        return np.sort(self._turned(corners), axis=1).reshape(-1, 4)

    def points(self, points_xy: NDArray[Any]) -> NDArray[np.float64]:
        """From (n, 2). Beside boxes that are fractions, they may be fractions too, or pixels."""
        reach = np.abs(points_xy).max(initial=0)
        if not reach <= 4 * max(self.size_hw):
            raise ValueError("its points are not finite, or lie far outside the picture")
        if not self.normalised and 0 < reach < 1.5:
            raise ValueError("its points are fractions of the picture, and its box is in pixels")
        return self._turned(points_xy * self.labelled_hw[::-1] if self.normalised and reach <= 2 else points_xy)

    def patch(self, patch: Patch) -> Patch:
        if not self.orientation:
            return patch
        (height, width), (top, left), pixels = self.size_hw, patch[:2], patch.pixels.T
        if self.orientation in (6, 7):
            left, pixels = width - left - pixels.shape[1], pixels[:, ::-1]
        if self.orientation in (7, 8):
            top, pixels = height - top - pixels.shape[0], pixels[::-1]
        return Patch(left, top, pixels)

    def _turned(self, points_xy: NDArray[Any]) -> NDArray[np.float64]:
        if not self.orientation:
            return points_xy
        mirrored = [self.orientation in (6, 7), self.orientation in (7, 8)]  # images of orientation 5
        swapped = points_xy[..., ::-1]
        return np.where(mirrored, self.size_hw[::-1] - swapped, swapped)
