"""Made-up scenes with known crossings and visits, through the tracker and the counter."""

import cv2
import numpy as np
import pytest

from dalidet import InputError
from dalidet.client import Counter, Tracker
from dalidet.client.tracking.regions import stretch_inside
from tests.client.tracking.test_tracker import at

GATE = {"gate": [[0, 300], [600, 300]]}
BAY = {"bay": [[100, 100], [400, 100], [400, 280], [100, 280]]}
JITTER = [300 + 7 * (-1) ** frame for frame in range(30)]


def events_of(frames, lines=GATE, zones=None, rate=25):
    tracker, counter, events = Tracker(), Counter(lines, zones or {}), []
    for number, objects in enumerate(frames):
        events += counter.update(tracker.update(at(*objects), number / rate), number / rate)
    events += counter.finish(len(frames) / rate)
    assert sum(sum(ways.values()) for kind in counter.counts.values() for ways in kind.values()) == len(events)
    return events


@pytest.mark.parametrize(
    ("heights", "expected"),
    [
        ([*range(200, 400, 10)], ["down"]),  # with one frame exactly on the line
        ([*range(405, 200, -10)], ["up"]),
        ([*range(200, 400, 10), *range(400, 200, -10)], ["down", "up"]),
        ([*range(200, 300, 10), *JITTER, *range(300, 400, 10)], ["down"]),
        ([*range(200, 300, 10), *JITTER], ["down"]),
        ([*range(200, 300, 10), *JITTER[1:-1]], ["down"]),
        ([*range(200, 300, 10), *JITTER, *range(300, 200, -10)], []),
        ([*range(200, 300, 10)], []),
        (JITTER, []),
        ([*range(295, 400, 10)], ["down"]),
    ],
)
def test_crossings(heights, expected):
    assert [event.direction for event in events_of([[(300, y)] for y in heights])] == expected


@pytest.mark.parametrize(
    ("line", "step", "expected"),
    [
        ([[600, 300], [0, 300]], (0, 10), ["down"]),
        ([[300, 0], [300, 600]], (10, 0), ["right"]),
        ([[300, 600], [300, 0]], (10, 0), ["right"]),
        ([[250, 0], [350, 600]], (-10, 0), ["left"]),
        ([[0, 300], [290, 300]], (0, 10), []),  # past its end
    ],
)
def test_directions_are_those_of_the_picture(line, step, expected):
    frames = [[(300 + step[0] * count, 300 + step[1] * count)] for count in range(-9, 10)]
    assert [event.direction for event in events_of(frames, {"gate": line})] == expected


@pytest.mark.parametrize("every", [1, 3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_traffic_gives_exactly_its_crossings_at_any_rate(seed, every):
    """Five lanes, with noise, misses and weak boxes. Each car is seen from 200 pixels before the line to 200 after."""
    random = np.random.default_rng(seed)
    speeds = [90, -150, 220, -300, 120]
    cars = [(lane, 3 + 2.5 * turn + random.random()) for lane in range(5) for turn in range(3)]  # and when it crosses
    frames = []
    for seconds in np.arange(0, 12, every / 30):
        points = [(60 + 120 * lane, 300 + speeds[lane] * (seconds - crosses_s)) for lane, crosses_s in cars]
        seen = [point + random.normal(0, 1.5, 2) for point in points if abs(point[1] - 300) < 200]
        frames.append([(*point, random.choice([0.9, 0.3, 0.01], p=[0.9, 0.06, 0.04])) for point in seen])
    events = sorted((event.direction, event.seconds) for event in events_of(frames, rate=30 / every))
    expected = sorted(("down" if speeds[lane] > 0 else "up", crosses_s) for lane, crosses_s in cars)
    assert [direction for direction, _ in events] == [direction for direction, _ in expected]
    np.testing.assert_allclose([time_s for _, time_s in events], [time_s for _, time_s in expected], atol=0.1)


def test_an_object_under_two_classes_counts_once_as_its_usual_class():
    frames = [[(300, y, 0.8, 2), (301, y, 0.9 if y % 30 == 0 else 0.6, 7)] for y in range(200, 400, 10)]
    [event] = events_of(frames)
    assert event.to_dict() == {"line": "gate", "direction": "down", "track_id": 1, "class_id": 2, "class_name": "car"}


def test_a_crossing_while_hidden_counts():
    assert len(events_of([[(300, y)] if abs(y - 300) > 60 else [] for y in range(100, 500, 10)])) == 1


@pytest.mark.parametrize("rate", [25, 2.5])
def test_a_visit_has_its_own_times_at_any_rate(rate):
    frames = [[(13 + 100 * seconds, 200)] for seconds in np.arange(0, 6, 1 / rate)]
    entered, left = events_of(frames, {}, BAY, rate)
    assert (entered.direction, "duration_s" in entered.to_dict()) == ("enter", False)
    assert (entered.seconds, left.seconds) == pytest.approx((0.87, 3.87))
    assert left.to_dict() == entered.to_dict() | {"zone": "bay", "direction": "exit", "duration_s": 3.0}


@pytest.mark.parametrize(
    ("xs", "durations"),
    [
        ([*range(40, 100, 10), *(x - 200 for x in JITTER), *range(100, 30, -10)], [1.16]),
        ([200] * 26, [1.0]),  # there from the first frame to the last
        ([200] * 26 + [None] * 50 + [200] * 51, [1.0, 2.0]),
        ([200, None, None], []),
    ],
)
def test_visits(xs, durations):
    events = events_of([[] if x is None else [(x, 200)] for x in xs], {}, BAY)
    assert [event.direction for event in events] == ["enter", "exit"] * len(durations)
    assert [event.duration_s for event in events[1::2]] == pytest.approx(durations, abs=0.05)


def test_a_narrow_zone_is_visited_between_two_frames():
    strip = {"strip": [[101, 0], [111, 0], [111, 400], [101, 400]]}
    assert events_of([[(x, 200)] for x in range(0, 300, 20)], {}, strip)[1].duration_s == pytest.approx(0.02)


def test_steps_meet_a_hollow_zone_where_opencv_says():
    zone = [(0, 0), (100, 0), (100, 100), (70, 100), (70, 30), (30, 30), (30, 100), (0, 100)]
    random, shares = np.random.default_rng(0), np.linspace(0, 1, 201)
    for before, after in random.integers(-2, 13, (150, 2, 2)) * 10 + 0.5:
        for end in (after, before):
            points = before + shares[:, None] * (end - before)
            inside = shares[[cv2.pointPolygonTest(np.float32(zone), point, False) > 0 for point in points.tolist()]]
            first, last = stretch_inside(zone, tuple(before), tuple(end)) or (0, 0)
            if len(inside):
                assert first - 1e-9 <= inside[0] and inside[-1] <= last + 1e-9
            for share in (first + 1e-4, last - 1e-4) if last - first > 1e-3 else ():
                point = (before + share * (end - before)).tolist()
                assert cv2.pointPolygonTest(np.float32(zone), point, True) > -1e-3


@pytest.mark.parametrize(
    ("kind", "points", "message"),
    [
        ("lines", [0, 300, 960, 300], "expected points of x and y in pixels"),
        ("lines", [[0, 300], [960, float("nan")]], "expected points of x and y in pixels"),
        ("lines", [[0, 300], [960, "300"]], "expected points of x and y in pixels"),
        ("lines", [[0, 0.5], [1, 0.5]], "the points are in pixels and not fractions"),
        ("lines", [[0, 300]], "a line has two points, not 1"),
        ("lines", [[5, 5], [5, 5]], "the two ends of the line are the same point"),
        ("zones", [[0, 0], [50, 50]], "a zone has at least three corners, not 2"),
        ("zones", [], "a zone has at least three corners, not 0"),
        ("zones", [[0, 0], [5, 5], [9, 9]], "the corners of the zone lie on one line"),
        ("zones", [[0, 0], [9, 0], [0, 9], [9, 9]], "the edges of the zone cross each other"),
    ],
)
def test_what_is_no_line_or_zone_is_refused_by_name(kind, points, message):
    with pytest.raises(InputError, match=f"{kind}.mine: {message}"):
        Counter(**{"lines": {}, "zones": {}, kind: {"mine": points}})


def test_a_zone_may_be_an_array_that_ends_with_its_first_corner():
    closed = np.array([*BAY["bay"], BAY["bay"][0]])
    assert Counter({}, {"bay": closed}).regions == Counter({}, BAY).regions
