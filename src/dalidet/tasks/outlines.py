"""The outlines of a mask, as polygons."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.tasks.run_lengths import Patch

Points = NDArray[np.floating[Any]]  # (n, 2): x and y

_OUTWARDS_XY = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])  # from a pixel's top, right, bottom and left side


def rings_of(patch: Patch, tolerance_px: float) -> list[Points]:
    """A polygon for each part and each hole, within about `tolerance_px` of the mask's edge."""
    step = max(1, int(tolerance_px))
    rings = _traced(patch.pixels[step // 2 :: step, step // 2 :: step])
    return [ring * step + (patch.left, patch.top) for ring in _simplified(rings, tolerance_px / step)] if rings else []


def as_one_ring(rings: list[Points]) -> Points:
    """Each further ring is reached from the nearest corner, along a line that is walked there and back."""
    whole, *others = sorted(rings, key=len, reverse=True)
    for ring in others:
        distances = np.square(whole[:, None] - ring).sum(axis=2)
        here, there = divmod(int(distances.argmin()), len(ring))
        whole = np.vstack([whole[: here + 1], ring[there:], ring[: there + 1], whole[here:]])
    return whole


def _traced(pixels: NDArray[np.bool_]) -> list[Points]:
    """Walks along the middles of the pixels' outer sides, with the mask on its right. A ring ends where it began."""
    flat, width = np.pad(pixels, 1).ravel(), pixels.shape[1] + 2
    outwards = _OUTWARDS_XY @ [1, width]
    found = [4 * np.flatnonzero(flat & ~np.roll(flat, -out)) + side for side, out in enumerate(outwards)]
    keys = np.sort(np.concatenate(found))
    pixel, side = np.divmod(keys, 4)
    ahead = pixel + outwards[(side + 1) % 4]
    diagonal = ahead + outwards[side]
    turns = [4 * diagonal + (side - 1) % 4, 4 * ahead + side], 4 * pixel + (side + 1) % 4
    following = dict(enumerate(keys.searchsorted(np.select([flat[diagonal], flat[ahead]], *turns)).tolist()))
    points = np.column_stack(np.divmod(pixel, width)[::-1]) - 0.5 + _OUTWARDS_XY[side] / 2
    rings = []
    while following:
        walk = list(following.popitem())
        while walk[-1] != walk[0]:
            walk.append(following.pop(walk[-1]))
        rings.append(points[walk])
    return rings


def _simplified(rings: list[Points], tolerance: float) -> list[Points]:
    """By Douglas and Peucker's method, on all stretches at once. Each ring keeps three corners or more."""
    points, bounds = np.concatenate(rings), list(itertools.pairwise(np.cumsum([0, *map(len, rings)]).tolist()))
    kept = np.zeros(len(points), bool)
    kept[[start + (stop - 1 - start) * third // 3 for start, stop in bounds for third in range(4)]] = True
    places = points @ np.array([1, 1j])
    while True:
        corners, stretch = np.flatnonzero(kept), kept.cumsum() - 1
        offsets, chords = places - places[corners][stretch], np.diff(places[corners], append=0)[stretch]
        along = ((offsets * chords.conj()).real / np.maximum(np.abs(chords) ** 2, 1e-9)).clip(0, 1)
        distances = np.abs(offsets - along * chords)
        furthest = np.flatnonzero(distances == np.maximum(np.maximum.reduceat(distances, corners), tolerance)[stretch])
        if not len(furthest):
            return [points[start:stop][kept[start:stop]][:-1] for start, stop in bounds]
        kept[furthest[np.diff(stretch[furthest], prepend=-1) > 0]] = True
