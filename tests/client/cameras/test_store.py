"""The folder of results: hours, a full disk, old files and later formats."""

import contextlib
import json
import resource
import signal
import time

import pytest

from dalidet import InputError
from dalidet.client.cameras.account import gap_line, iso
from dalidet.client.cameras.results import Position
from dalidet.client.cameras.service.store import EVENTS, FRAMES, GAPS, Store
from dalidet.client.cameras.settings import Camera
from tests.support.servers import wait_for

CAMERA = Camera(url="rtsp://host/a", lines={"a": [[0, 5], [9, 5]]})


def write_frame(store, number, time_text):
    return store.write_frame("gate", time_text, json.dumps({"time": time_text, "frame": number}))


@contextlib.contextmanager
def room_for(size):
    """No file may grow beyond this, and a write that would is cut short, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_files_turn_over_each_hour_and_a_restart_goes_on_from_them(tmp_path):
    with Store(tmp_path) as store:
        assert store.position("gate", CAMERA) == Position()
        store.note("gate", Position(8, 5000, 1.0, (64, 96)))
        write_frame(store, 6, "2026-03-01T23:59:59.999999Z")
        write_frame(store, 7, "2026-03-02T00:00:00.000000Z")
        with pytest.raises(InputError, match="another process is recording the camera gate"):
            Store(tmp_path).claim("gate")
    first, second = sorted((tmp_path / "frames").iterdir())
    assert (first.name, second.name) == ("2026-03-01T23.gate.jsonl", "2026-03-02T00.gate.jsonl")
    whole = second.read_bytes()
    second.write_bytes(whole + whole[:20])
    with Store(tmp_path) as store:
        position = store.position("gate", CAMERA)
        assert (position.next_frame, iso(position.last_utc_s)) == (8, "2026-03-02T00:00:00.000000Z")
        assert (position.next_track_id >= 5000, position.regions_hw, second.read_bytes()) == (True, (64, 96), whole)
        assert store.position("gate", Camera(url=CAMERA.url)).regions_hw is None


def test_a_full_disk_tears_no_line_and_loses_no_event(tmp_path):
    now = iso(time.time())
    events = [{"camera": "gate", "time": now, "track_id": number} for number in range(20)]
    with Store(tmp_path) as store:
        store.position("gate", CAMERA)
        with room_for(300):
            faults = [write_frame(store, number, now) for number in range(20)]
            for event in events:
                store.write(EVENTS, event)
            store.tend()
        assert write_frame(store, 20, now) is None
    [frames], [written] = ((tmp_path / kind).iterdir() for kind in ("frames", "events"))
    kept = [number for number, fault in enumerate(faults) if not fault]
    assert 0 < len(kept) < 20
    assert [json.loads(line)["frame"] for line in frames.read_text().splitlines()] == [*kept, 20]
    assert list(map(json.loads, written.read_text().splitlines())) == events


def test_no_frame_number_comes_again_after_a_kill_in_an_outage(tmp_path):
    with Store(tmp_path) as store:
        store.position("gate", CAMERA)
        write_frame(store, 7, iso(time.time()))
        store.write(GAPS, gap_line("gate", "dropped", frames=20, first_frame=8, last_frame=27))
    with Store(tmp_path) as store:
        assert store.position("gate", CAMERA).next_frame == 28


def test_a_late_event_does_not_bring_back_a_finished_file(tmp_path):
    event = {"camera": "gate", "time": iso(time.time() - 3 * 3600)}
    earliest = iso(time.time() - 60)[:13]
    with Store(tmp_path) as store:
        store.write(EVENTS, event)
    [path] = (tmp_path / EVENTS).iterdir()
    assert (path.name >= earliest, json.loads(path.read_text())) == (True, event)


def test_a_file_that_cannot_be_written_holds_up_no_other_and_is_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("dalidet.client.cameras.service.store._MAX_HELD", 2)
    hour = "2999-01-01T00"
    with Store(tmp_path) as store:
        (blocked := tmp_path / EVENTS / f"{hour}.gate.jsonl").mkdir()
        for number in range(3):
            for camera in ("gate", "yard"):
                store.write(EVENTS, {"camera": camera, "time": hour, "track_id": number})
        assert len(blocked.with_name(f"{hour}.yard.jsonl").read_text().splitlines()) == 3
        assert "gate: its events cannot be written" in caplog.text and "further ones are lost" in caplog.text
        blocked.rmdir()
        store.tend()
        assert [json.loads(line)["track_id"] for line in blocked.read_text().splitlines()] == [0, 1]


def test_only_its_own_old_files_are_deleted_and_only_if_asked(tmp_path):
    with Store(tmp_path) as store:
        store.position("gate", CAMERA)
        for days in (0.9, 3):
            write_frame(store, 0, iso(time.time() - days * 86_400))
        store.tend()
    old, recent = sorted((tmp_path / FRAMES).iterdir())
    others = [old.with_name(name) for name in ("notes.jsonl", "2020-01-01T00.mine.jsonl", f"{old.name}.gz")]
    for path in others:
        path.touch()
    with Store(tmp_path, keep_days=1) as store:
        store.tend()
        wait_for(lambda: not old.exists())
    assert set((tmp_path / FRAMES).iterdir()) == {recent, *others}


def test_a_later_format_is_refused(tmp_path):
    with Store(tmp_path) as store:
        (tmp_path / "state/gate.json").write_text('{"version": 2, "more": 1}')
        with pytest.raises(InputError, match="has the newer format 2"):
            store.claim("gate")
