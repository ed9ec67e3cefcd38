"""Turns tracks into events: crossings of lines, and entries to and exits from zones.

An object is where the centre of its box is. So that jitter counts once, it has crossed a line or left a zone only
when it is clear of it, or when its track ends.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dalidet.client.tracking.regions import (
    Line,
    Point,
    Regions,
    Zone,
    cuts,
    directions,
    distance_to_edge,
    side,
    stretch_inside,
)
from dalidet.client.tracking.tracker import LOST_S, is_break, repeats
from dalidet.detections import NO_TRACK, Detections

Points = Sequence[Sequence[float]]
Counts = dict[str, dict[str, dict[str, int]]]

_CLEAR = 0.3  # of a box's size


@dataclass(frozen=True)
class Event:
    kind: Literal["line", "zone"]
    name: str
    direction: str  # up, down, left or right in the picture for a line; enter or exit for a zone
    track_id: int
    class_id: int  # the class that the track has had most, by score
    class_name: str
    seconds: float  # when it happened, which is before it was certain
    duration_s: float | None = None  # the time in the zone, at an exit

    def to_dict(self) -> dict[str, Any]:
        """For JSON. The caller adds the time, on its own clock."""
        spent = {} if self.duration_s is None else {"duration_s": round(self.duration_s, 3)}
        what = {"track_id": self.track_id, "class_id": self.class_id, "class_name": self.class_name}
        return {self.kind: self.name, "direction": self.direction, **what, **spent}


@dataclass(slots=True)
class _Passage:
    """Of one object, at one line."""

    is_past: bool  # the side that it was last clear on, or began on
    was_clear: bool = False
    crossed_s: float | None = None  # when it went over the line, if it has not been clear of it since


@dataclass(slots=True)
class _Object:
    track_id: int
    point: Point
    seen_s: float
    passages: dict[str, _Passage]
    stays: dict[str, tuple[float, float]] = field(default_factory=dict)  # by zone: its first and last time inside
    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by class


class Counter:
    """Counts the tracks of one video or camera. Raises `InputError` for a line or zone that is not one.

    `counts` is like `{"lines": {"gate": {"up": 0, "down": 2}}, "zones": {"bay": {"enter": 1, "exit": 1}}}`.
    """

    def __init__(self, lines: Mapping[str, Points], zones: Mapping[str, Points]) -> None:
        self.regions = Regions.of(lines, zones)
        self.counts: Counts = {
            "lines": {name: dict.fromkeys(sorted(directions(line)), 0) for name, line in self.regions.lines.items()},
            "zones": {name: {"enter": 0, "exit": 0} for name in self.regions.zones},
        }
        self._objects: dict[int, _Object] = {}
        self._class_names: dict[int, str] = {}
        self._seconds = -math.inf

    def update(self, found: Detections, seconds: float) -> list[Event]:
        """The events that this frame makes certain. Give it all that `Tracker.update` returned, weak boxes too."""
        if found.track_ids is None and len(found):
            raise ValueError("these detections have no track_ids; pass them through a Tracker first")
        if not self.regions:
            return []
        events = self.finish(self._seconds) if is_break(self._seconds, seconds) else []
        self._seconds = seconds
        for track_id, class_id, score, (x1, y1, x2, y2) in _tracked_rows(found):
            self._class_names[class_id] = found.class_names.get(class_id, str(class_id))
            point, size = ((x1 + x2) / 2, (y1 + y2) / 2), (x2 - x1, y2 - y1)
            is_new = track_id not in self._objects
            if is_new:
                passages = {name: _Passage(side(*line, point) > 0) for name, line in self.regions.lines.items()}
                self._objects[track_id] = _Object(track_id, point, seconds, passages)
            one = self._objects[track_id]
            one.votes[class_id] += score
            for name, line in self.regions.lines.items():
                events += self._at_line(one, name, line, point, size)
            for name, zone in () if is_new else self.regions.zones.items():  # a box in one frame alone is no visit
                events += self._at_zone(one, name, zone, point, size)
            one.point, one.seen_s = point, seconds
        return events + self._end([one for one in self._objects.values() if seconds - one.seen_s > LOST_S])

    def finish(self, seconds: float) -> list[Event]:
        """Ends every track, as at the end of a video. Objects leave their zones at the time they were last seen."""
        self._seconds = seconds
        return self._end(list(self._objects.values()))

    def _at_line(self, one: _Object, name: str, line: Line, point: Point, size: Point) -> list[Event]:
        passage, (start, end) = one.passages[name], line
        before, now = side(start, end, one.point), side(start, end, point)
        if (before > 0) != (now > 0):
            if not cuts(start, end, one.point, point):  # it went round an end
                passage.crossed_s = None
            elif (now > 0) != passage.is_past:
                passage.crossed_s = self._time_at(one, before / (before - now))
        if abs(now) <= _CLEAR * math.hypot(size[0] * (end[1] - start[1]), size[1] * (end[0] - start[0])):
            return []
        events = self._crossing(one, name) if (now > 0) != passage.is_past else []
        passage.is_past, passage.was_clear, passage.crossed_s = now > 0, True, None
        return events

    def _crossing(self, one: _Object, name: str) -> list[Event]:
        passage = one.passages[name]
        if passage.crossed_s is None:
            return []
        direction = directions(self.regions.lines[name])[passage.is_past]
        return [self._event("line", name, direction, one, passage.crossed_s)]

    def _at_zone(self, one: _Object, name: str, zone: Zone, point: Point, size: Point) -> list[Event]:
        inside = stretch_inside(zone, one.point, point)
        events = []
        if inside:
            first_s, last_s = (self._time_at(one, share) for share in inside)
            if name not in one.stays:
                events.append(self._event("zone", name, "enter", one, first_s))
            one.stays[name] = one.stays.get(name, (first_s,))[0], last_s
        is_outside = name in one.stays and not (inside and inside[1] == 1)
        if is_outside and distance_to_edge(zone, point) > _CLEAR * max(size):
            events.append(self._exit(one, name))
        return events

    def _time_at(self, one: _Object, share: float) -> float:
        """When it had made this share of its latest step."""
        return one.seen_s * (1 - share) + self._seconds * share

    def _exit(self, one: _Object, name: str) -> Event:
        first_s, last_s = one.stays.pop(name)
        return self._event("zone", name, "exit", one, last_s, last_s - first_s)

    def _end(self, ended: Sequence[_Object]) -> list[Event]:
        events = []
        for one in ended:
            del self._objects[one.track_id]
            for name, passage in one.passages.items():
                events += self._crossing(one, name) if passage.was_clear else []
            events += [self._exit(one, name) for name in list(one.stays)]
        return events

    def _event(
        self,
        kind: Literal["line", "zone"],
        name: str,
        direction: str,
        one: _Object,
        seconds: float,
        duration_s: float | None = None,
    ) -> Event:
        self.counts[f"{kind}s"][name][direction] += 1
        class_id = max(one.votes, key=one.votes.__getitem__)
        return Event(kind, name, direction, one.track_id, class_id, self._class_names[class_id], seconds, duration_s)


def _tracked_rows(found: Detections) -> Iterator[tuple[int, int, float, list[float]]]:
    """The id, class, score and box of each object. One that was reported under two classes is there once."""
    if found.track_ids is None:
        return iter(())
    rows = (found.track_ids != NO_TRACK).nonzero()[0]
    rows = rows[~repeats(found.boxes_xyxy[rows], found.class_ids[rows], found.scores[rows]).any(axis=1)]
    columns = (found.track_ids, found.class_ids, found.scores, found.boxes_xyxy)
    return zip(*(column[rows].tolist() for column in columns), strict=True)
