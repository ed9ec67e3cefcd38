"""The tracker, on made-up scenes whose objects are known."""

import json
import pickle

import numpy as np
import pytest

from dalidet.client import Counter, Detections, Tracker
from dalidet.thresholds import Thresholds

NAMES = {0: "person", 2: "car", 7: "truck"}


def at(*objects, size=40):
    """Each is the x and y of a centre, and may add a score and a class."""
    rows = np.reshape([(*one, *(0.9, 2)[len(one) - 2 :]) for one in objects], (-1, 4))
    boxes = np.hstack([rows[:, :2] - size / 2, rows[:, :2] + size / 2])
    return Detections(np.float32(boxes), np.float32(rows[:, 2]), np.int32(rows[:, 3]), NAMES)


def ids(tracker, seconds, *objects):
    return tracker.update(at(*objects), seconds).track_ids.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_objects_keep_their_ids_through_dropped_frames_misses_and_any_order(seed):
    random, tracker, seen = np.random.default_rng(seed), Tracker(), set()
    starts = np.column_stack([random.uniform(0, 500, 8), 150 * np.arange(8)])
    speeds = np.column_stack([random.uniform(-400, 400, 8), np.zeros(8)])
    steps = [0, 1, 1, 1, 1, *random.choice([1, 1, 1, 2, 3, 10], 60)]  # at 10, the fastest moves by three of its widths
    for count, seconds in enumerate(np.cumsum(steps) / 30):
        shown = random.permutation(8)[: 8 if count < 5 else 7]
        points = (starts + speeds * seconds + random.normal(0, 1, (8, 2)))[shown]
        seen |= set(zip(shown.tolist(), ids(tracker, seconds, *points), strict=True))
    assert (len(seen), tracker.next_id) == (8, 9)


def test_two_that_pass_through_each_other_keep_their_ids():
    tracker = Tracker()
    for frame in range(40):
        assert ids(tracker, frame / 25, (10 * frame, 100), (395 - 10 * frame, 104)) == [1, 2]


def test_an_object_that_jumps_clear_of_its_first_box_is_followed():
    tracker = Tracker()
    assert [ids(tracker, frame / 10, (90 * frame, 50)) for frame in range(6)] == [[1]] * 6


def test_weak_boxes_continue_a_track_and_start_none():
    tracker = Tracker(first_id=70)
    assert ids(tracker, 0.0, (100, 100, 0.9), (300, 100, 0.4)) == [70, -1]
    assert ids(tracker, 0.1, (102, 100, 0.2), (300, 100, 0.4)) == [70, -1]
    assert ids(tracker, 0.2, (104, 100, 0.05)) == [-1]
    assert ids(tracker, 0.3, (110, 100, 0.6), (106, 100, 0.3)) == [70, -1]  # the strong one, though it is farther


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        (Thresholds(0.2), [1, 2, 3]),
        (Thresholds(0.8), [-1, -1, -1]),
        (Thresholds(0.8, {0: 0.25}), [-1, -1, 1]),
        (Thresholds(0), [1, -1, -1]),
    ],
)
def test_the_thresholds_say_what_starts_a_track(thresholds, expected):
    assert ids(Tracker(thresholds=thresholds), 0, (0, 0, 0.6), (100, 0, 0.3), (200, 0, 0.3, 0)) == expected


def test_tracks_end_by_time_and_not_by_frames():
    for rate in (2, 200):
        for away_s, expected in ((1, 1), (2.5, 2)):
            tracker = Tracker()
            ids(tracker, 0, (100, 100))
            for seconds in np.arange(1 / rate, away_s, 1 / rate):
                assert ids(tracker, seconds) == []
            assert ids(tracker, away_s, (100, 100)) == [expected]
    tracker = Tracker()  # slow frames, the same time twice, an outage, and a clock that is set back
    assert [ids(tracker, seconds, (100, 100)) for seconds in (0, 5, 5, 3600, 7)] == [[1], [1], [1], [2], [3]]


def test_a_track_outlasts_a_change_of_class_and_does_not_jump_to_another():
    tracker = Tracker()
    assert ids(tracker, 0.0, (100, 100, 0.9, 2)) == [1]
    assert ids(tracker, 0.1, (101, 100, 0.9, 7)) == [1]
    assert ids(tracker, 0.2, (102, 100, 0.9, 2), (102, 101, 0.6, 7)) == [1, 2]
    assert ids(tracker, 0.3, (103, 101, 0.9, 7), (103, 100, 0.6, 2)) == [1, 2]
    assert ids(tracker, 0.4, (130, 100, 0.9, 0)) == [3]


@pytest.mark.filterwarnings("error")
def test_odd_boxes_harm_no_track():
    tracker = Tracker()
    boxes = np.float32([[0, 0, 40, 40], [np.nan, 0, 1, 1], [90, 90, 90, 90], [300, 300, 200, 310], [0, 0, np.inf, 5]])
    for frame in range(4):
        found = tracker.update(Detections(boxes, np.full(5, 0.9, np.float32), np.int32([0, 1, 0, 1, 0])), frame / 10)
        assert found.track_ids[[0, 1, 4]].tolist() == [1, -1, -1]


def test_nothing_is_kept_of_tracks_that_have_ended():
    tracker, counter = Tracker(), Counter({"gate": [[0, 50], [900, 50]]}, {"bay": [[0, 0], [900, 0], [900, 90]]})

    def held_after(frames):
        for frame in frames:
            found = at(*((100 * lane + 400 * (frame // 5 % 2), 25 * (frame % 5)) for lane in range(3)))
            counter.update(tracker.update(found, 1.8e9 + frame / 2), 1.8e9 + frame / 2)
        return len(pickle.dumps((tracker, counter)))

    early, late = held_after(range(100)), held_after(range(100, 1000))
    assert tracker.next_id > 500
    assert late - early < 50  # larger ids and counts take a few more bytes


def test_ids_follow_their_rows_into_json_and_supervision():
    found = Tracker(5).update(at((0, 0, 0.9), (100, 0, 0.8), (200, 0, 0.3)), 0)
    rows = json.loads(json.dumps(found.to_dicts()))
    assert [row["track_id"] for row in rows] == [one.track_id for one in found] == [5, 6, None]
    assert Detections.from_dicts(rows).to_dicts() == rows
    assert found[::-1].to_supervision().tracker_id.tolist() == [-1, 6, 5]
    assert Detections.concatenate([found.above(0.85), at((0, 0))]).track_ids.tolist() == [5, -1]
    plain = at((0, 0))
    assert (plain.track_ids, plain.to_supervision().tracker_id, "track_id" in plain.to_dicts()[0]) == (
        None,
        None,
        False,
    )
