"""When a camera whose process has crashed is started again."""

import queue
from types import SimpleNamespace
from unittest import mock

import numpy as np

from dalidet.client.cameras.results import Position
from dalidet.client.cameras.service import roster
from dalidet.client.cameras.settings import Camera


def test_a_camera_that_keeps_crashing_waits_longer_each_time(monkeypatch):
    now_s, starts_s = 0, []
    monkeypatch.setattr(roster, "time", SimpleNamespace(monotonic=lambda: now_s))
    monkeypatch.setattr(roster, "Worker", lambda *_, **given: mock.Mock(is_hung=bool, **given))
    cameras = roster.Roster(None, queue.Queue(), 1)
    for now_s in range(400):
        was_running = bool(cameras.placed)
        cameras.arrange({"gate": Camera(url="rtsp://host/a")}, lambda *_: Position())
        if cameras.placed and not was_running:
            starts_s.append(now_s)
        if cameras.placed and (now_s < 130 or now_s == 300):
            cameras.ended(cameras.placed["gate"].worker)
    assert np.diff(starts_s[:-1]).tolist() == [1, 2, 4, 8, 16, 32, 60, 60]
    assert starts_s[-1] == 301  # at once, after it has run well
