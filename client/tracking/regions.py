"""The lines and zones at which objects are counted, in the picture's pixels: their checks and geometry."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator

from dalidet.errors import validating

Point = tuple[float, float]

_FARTHEST_PX = 1_000_000


def _points(given: Any, example: str) -> tuple[Point, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or not all(map(_is_point, given)):
        raise ValueError(f"expected points of x and y in pixels, such as {example}")
    points = tuple((float(x), float(y)) for x, y in given)
    if len(set(points)) > 1 and all(0 <= value <= 1 for point in points for value in point):
        raise ValueError(f"the points are in pixels and not fractions of the picture, such as {example}")
    return points


def _is_point(given: Any) -> bool:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    return is_pair and all(
        isinstance(one, int | float) and type(one) is not bool and abs(one) <= _FARTHEST_PX for one in given
    )


def _line(given: Any) -> tuple[Point, ...]:
    points = _points(given, "[[0, 300], [960, 300]]")
    if len(points) != 2:
        raise ValueError(f"a line has two points, not {len(points)}")
    if points[0] == points[1]:
        raise ValueError("the two ends of the line are the same point")
    return points


def _zone(given: Any) -> tuple[Point, ...]:
    points = _points(given, "[[100, 100], [400, 100], [400, 280]]")
    corners = tuple(start for start, end in edges(points) if start != end)  # some tools repeat the first at the end
    if len(corners) < 3:
        raise ValueError(f"a zone has at least three corners, not {len(set(points))}; a rectangle needs all four")
    if not any(side(corners[0], corners[1], corner) for corner in corners):
        raise ValueError("the corners of the zone lie on one line")
    if any(cuts(*one, *other) for one in edges(corners) for other in edges(corners) if not set(one) & set(other)):
        raise ValueError("the edges of the zone cross each other; give its corners in order around it")
    return corners


Line = Annotated[tuple[Point, Point], BeforeValidator(_line)]
Zone = Annotated[tuple[Point, ...], BeforeValidator(_zone)]


class Regions(BaseModel, extra="forbid", frozen=True):
    """By their names."""

    lines: dict[str, Line] = {}
    zones: dict[str, Zone] = {}

    @classmethod
    def of(cls, lines: Mapping[str, Any], zones: Mapping[str, Any]) -> Self:
        """Raises `InputError` for a line or zone that is not one."""
        with validating("cannot count"):
            return cls.model_validate({"lines": lines, "zones": zones})

    def __bool__(self) -> bool:
        return bool(self.lines or self.zones)

    def warning_for(self, size_hw: tuple[int, int]) -> str:
        """Names those that lie beside a picture of this size. Empty if none does."""
        height, width = size_hw
        beside = []
        for name, points in (*self.lines.items(), *self.zones.items()):
            xs, ys = zip(*points, strict=True)
            if max(xs) <= 0 or max(ys) <= 0 or min(xs) >= width or min(ys) >= height:
                beside.append(name)
        cause = f"the picture has {width} x {height} pixels"
        return f"nothing can be counted at {', '.join(beside)}, since {cause}" if beside else ""


def edges(corners: Sequence[Point]) -> Iterator[tuple[Point, Point]]:
    return zip(corners, (*corners[1:], *corners[:1]), strict=True)


def side(start: Point, end: Point, point: Point) -> float:
    """The point's distance from a line, times the line's length. It is positive below a line that runs to the right."""
    return (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])


def directions(line: Line) -> tuple[str, str]:
    """The words for a crossing to the line's positive side, and for one back."""
    (x1, y1), (x2, y2) = line
    if abs(x2 - x1) >= abs(y2 - y1):
        return ("down", "up") if x2 > x1 else ("up", "down")
    return ("left", "right") if y2 > y1 else ("right", "left")


def cuts(start: Point, end: Point, before: Point, after: Point) -> bool:
    """Whether the step from `before` to `after` goes over the line, between its ends."""
    changes_side = (side(start, end, before) > 0) != (side(start, end, after) > 0)
    return changes_side and side(before, after, start) * side(before, after, end) <= 0


def stretch_inside(corners: Sequence[Point], before: Point, after: Point) -> tuple[float, float] | None:
    """Where a step is first and last inside a zone, as shares of the step. None if it stays outside."""
    if before == after:  # any direction serves to find out whether the point is inside
        inside = _meetings(corners, before, (before[0] + 1, before[1]))
        return (0, 1) if sum(share > 0 for share in inside) % 2 else None
    shares = sorted(_meetings(corners, before, after))
    stretches = [(first, last) for first, last in zip(shares[::2], shares[1::2], strict=True) if first < 1 and last > 0]
    return (max(stretches[0][0], 0), min(stretches[-1][1], 1)) if stretches else None


def _meetings(corners: Sequence[Point], before: Point, after: Point) -> list[float]:
    """Where the endless line through two points meets the edges: 0 at the first point, and 1 at the second."""
    (x, y), dx, dy = before, after[0] - before[0], after[1] - before[1]
    shares, (x1, y1) = [], corners[-1]
    side1 = dx * (y1 - y) - dy * (x1 - x)
    for x2, y2 in corners:
        side2 = dx * (y2 - y) - dy * (x2 - x)
        if (side1 > 0) != (side2 > 0):
            shares.append(((x1 - x) * (y2 - y) - (y1 - y) * (x2 - x)) / (side2 - side1))
        x1, y1, side1 = x2, y2, side2
    return shares


def distance_to_edge(corners: Sequence[Point], point: Point) -> float:
    def to(start: Point, end: Point) -> float:
        dx, dy = end[0] - start[0], end[1] - start[1]
        share = min(max(((point[0] - start[0]) * dx + (point[1] - start[1]) * dy) / (dx * dx + dy * dy), 0), 1)
        return math.dist(point, (start[0] + share * dx, start[1] + share * dy))

    return min(to(start, end) for start, end in edges(corners))
