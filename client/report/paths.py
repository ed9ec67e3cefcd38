"""Masks, skeletons and oriented boxes as SVG paths, in few bytes."""

from collections.abc import Iterable, Sequence

import numpy as np

from dalidet.builds.card import Skeleton
from dalidet.tasks.boxes import Shapes
from dalidet.tasks.outlines import Points

_GRID = 1000  # steps along the picture's longer side, as in gallery.js
_TOLERANCE = 2  # steps


def paths_of(
    shapes: Sequence[Shapes], skeleton: Skeleton | None, size: tuple[int, int], *, most_bytes: int
) -> list[list[str]]:
    """For each of the first shapes, as many as fit: its rings, lines, dots and white dots, up to the last it has."""
    step_px, each = max(size) / _GRID, list[list[str]]()
    for shape in shapes:
        paths = []
        for sketch in shape.sketches(skeleton, _TOLERANCE * step_px):
            rings = (ring for ring in sketch.rings if np.ptp(ring, axis=0).max() > _TOLERANCE * step_px)
            dots = (_path(np.reshape(some, (-1, 1, 2)), step_px, "h0") for some in (sketch.dots, sketch.white_dots))
            paths = [_path(rings, step_px, "z"), _path(sketch.lines, step_px), *dots]
        while paths and not paths[-1]:
            paths.pop()
        most_bytes -= sum(len(path) + len('"",') for path in paths) + len("[],")
        if most_bytes < 0:
            break
        each.append(paths)
    return each if any(each) else []


def _path(lines: Iterable[Points], step_px: float, ending: str = "") -> str:
    parts = []
    for line in lines:
        x, y, *moves = np.diff((line / step_px).round().astype(int), axis=0, prepend=0).ravel().tolist()
        parts.append(f"M{x} {y}{'l' if moves else ''}{' '.join(map(str, moves))}{ending}")
    return "".join(parts).replace(" -", "-")
