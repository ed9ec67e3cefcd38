"""Draws a video's tracks on its frames, with its lines, zones and counts."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dalidet.boxes import box_iou
from dalidet.builds.card import Skeleton
from dalidet.client.report.drawing import colour_of, draw_shapes, one_line
from dalidet.client.tracking.counting import Event
from dalidet.client.tracking.regions import Point, Regions, directions
from dalidet.detections import Detection, Detections

_TRAIL_S = 1.5
_FLASH_S = 0.3  # for which a line or zone is lit after an event
_UNTRACKED, _REGION, _LIT = (190, 190, 190), (255, 220, 0), (255, 255, 255)

Rectangle = tuple[float, float, float, float]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class TrackPainter:
    """For the frames of one video, in their order. Each track has a colour of its own."""

    def __init__(self, regions: Regions, skeleton: Skeleton | None = None) -> None:
        self._regions, self._skeleton = regions, skeleton
        self._trails: dict[int, deque[tuple[float, Point]]] = {}
        self._counts = Counter[tuple[str, str, str]]()  # by kind, name and direction
        self._lit_until: dict[tuple[str, str], float] = {}

    def draw(self, picture: Image.Image, found: Detections, seconds: float, events: Iterable[Event]) -> Image.Image:
        """Changes `picture`, and returns it. `found` is above the thresholds, and `events` are new at this frame."""
        for event in events:
            self._counts[event.kind, event.name, event.direction] += 1
            self._lit_until[event.kind, event.name] = seconds + _FLASH_S
        rows, pen, unit = list(found), ImageDraw.Draw(picture), max(1, round(max(picture.size) / 960))
        self._extend_trails(rows, seconds)
        captions = _Captions(picture, found)
        tallies = list(self._draw_regions(pen, seconds, unit))
        for track_id, trail in self._trails.items():
            pen.line([point for _, point in trail], colour_of(track_id), unit)
        draw_shapes(picture, found, [_colour(one) for one in rows], 2 * unit, self._skeleton)
        font = ImageFont.load_default(15 * unit)
        for text, points in tallies:
            captions.write_tally(text, points, font)
        font = ImageFont.load_default(11 * unit)
        for one in rows:
            captions.write_beside(one, font)
        return picture

    def _extend_trails(self, rows: Iterable[Detection], seconds: float) -> None:
        for one in rows:
            if one.track_id is not None:
                x1, y1, x2, y2 = one.box_xyxy.tolist()
                self._trails.setdefault(one.track_id, deque()).append((seconds, ((x1 + x2) / 2, (y1 + y2) / 2)))
        for track_id, trail in list(self._trails.items()):
            while trail and not 0 <= seconds - trail[0][0] <= _TRAIL_S:
                trail.popleft()
            if not trail:
                del self._trails[track_id]

    def _draw_regions(
        self, pen: ImageDraw.ImageDraw, seconds: float, unit: int
    ) -> Iterator[tuple[str, tuple[Point, ...]]]:
        """Yields the words for each, and its points."""
        lines = [("line", name, line, sorted(directions(line))) for name, line in self._regions.lines.items()]
        zones = [("zone", name, (*zone, zone[0]), ["enter", "exit"]) for name, zone in self._regions.zones.items()]
        for kind, name, points, ways in (*zones, *lines):
            is_lit = seconds < self._lit_until.get((kind, name), -math.inf)
            pen.line(points, _LIT if is_lit else _REGION, (3 if is_lit else 2) * unit)
            yield f"{one_line(name)}: {', '.join(f'{way} {self._counts[kind, name, way]}' for way in ways)}", points


class _Captions:
    """The words on one picture. An object's caption is shortened or left out before it covers anything."""

    def __init__(self, picture: Image.Image, found: Detections) -> None:
        self._pen, self._size = ImageDraw.Draw(picture), picture.size
        self._boxes = found.boxes_xyxy.astype(float)
        self._written = np.zeros((0, 4))

    def write_tally(self, text: str, points: Iterable[Point], font: Font) -> None:
        """At the leftmost of the points that is free of other words."""
        width, height = self._measure(text, font)
        places = [self._inside(x, y - rise, width, height) for x, y in sorted(points) for rise in (height + 3, -3)]
        place = next((one for one in places if not box_iou(np.array([one]), self._written).any()), places[0])
        self._write(text, place, _REGION, font)

    def write_beside(self, one: Detection, font: Font) -> None:
        x1, y1, x2, y2 = one.box_xyxy.tolist()
        number, name = "" if one.track_id is None else str(one.track_id), one_line(one.class_name)
        for text in filter(None, (f"{name} {number}".strip(), number)):
            width, height = self._measure(text, font)
            if text != number and width > 1.5 * (x2 - x1):
                continue
            corners = (x1, y1 - height - 1), (x1, y2 + 1), (x2 + 1, y1), (x1 - width - 1, y1), (x1, y1)
            places = np.array([self._inside(x, y, width, height) for x, y in corners])
            is_small = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(axis=1) < 12 * width * height
            is_covering = box_iou(places, np.vstack([self._boxes[is_small], self._written])) > 0.01
            for place in places[~is_covering.any(axis=1)][:1].tolist():
                self._write(text, place, _colour(one), font)
                return

    def _measure(self, text: str, font: Font) -> tuple[float, float]:
        return self._pen.textlength(text, font) + 4, self._pen.textbbox((0, 0), "g", font)[3] + 1

    def _inside(self, left: float, top: float, width: float, height: float) -> Rectangle:
        left, top = max(0, min(left, self._size[0] - width)), max(0, min(top, self._size[1] - height))
        return left, top, left + width, top + height

    def _write(self, text: str, place: Rectangle, colour: tuple[int, ...], font: Font) -> None:
        self._pen.rectangle(place, colour)
        self._pen.text((place[0] + 2, place[1]), text, "black", font)
        self._written = np.vstack([self._written, place])


def _colour(one: Detection) -> tuple[int, ...]:
    return _UNTRACKED if one.track_id is None else colour_of(one.track_id)
