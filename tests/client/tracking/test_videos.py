"""Tracks and counts of video files, through the live server."""

import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from dalidet import InputError
from dalidet.client import Counter, predict
from dalidet.client.predicting import plan, tracks
from dalidet.client.report.drawing.tracks import TrackPainter
from dalidet.client.tracking.regions import Regions
from dalidet.client.tracking.tracker import Tracker
from tests.client.runs.test_predict import lines, stop_at
from tests.client.tracking.test_tracker import at
from tests.support.data.videos import write_steady
from tests.support.samples import jpeg
from tests.support.servers import blocks, dalidet

ZONES = {"all": [[-1, -1], [97, -1], [97, 65], [-1, 65]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A still, a video of two streams, and a video of one. No server decodes their codec."""
    folder = tmp_path_factory.mktemp("videos")
    (folder / "a.jpg").write_bytes(jpeg())
    write_steady(folder / "b.mkv", "mpeg4", counts=(8, 4))
    write_steady(folder / "c.mp4", "mpeg4", counts=(6,))
    return folder


@pytest.fixture(scope="module")
def least(detector, folder):
    """A threshold that a few boxes of each frame reach, while weaker ones can still continue their tracks."""
    scores = [found.scores[4] for _, found in detector.detect_video(folder / "c.mp4")]
    assert min(scores) > 0.11
    return round(float(np.median(scores)), 4)


@pytest.fixture(scope="module")
def tracking(server, folder, least):
    """One frame at a time, since batches differ in their last digits."""
    return functools.partial(predict, folder, url=server.grpc_url, min_score=least, zones=ZONES, concurrency=1)


@pytest.fixture(scope="module")
def whole(tracking, tmp_path_factory):
    tracking(out := tmp_path_factory.mktemp("whole"))
    return out


def results(out):
    return lines(out), lines(out, "events.jsonl"), json.loads((out / "predict.json").read_text())["counts"]


def test_tracking_only_adds_ids_and_a_later_run_removes_the_events(tracking, whole, tmp_path):
    tracked, first_ids = lines(whole), {}
    for line in tracked[1:]:
        ids = [one.pop("track_id") for one in line["detections"]]
        assert len(set(ids)) == len(ids) and None not in ids
        first_ids[line["source"]] = first_ids.get(line["source"]) or ids
    assert [min(ids) for ids in first_ids.values()] == [1, 1, 1]
    tracking(shutil.copytree(whole, tmp_path / "out"), zones=None)
    assert lines(tmp_path / "out") == tracked
    assert lines(whole, "events.jsonl") and not (tmp_path / "out/events.jsonl").exists()


@pytest.mark.parametrize("count", [4, 11])
def test_a_resumed_run_has_the_ids_and_events_of_an_unbroken_one(tracking, whole, tmp_path, count):
    with pytest.raises(KeyboardInterrupt):
        tracking(tmp_path, on_progress=stop_at(count))
    with pytest.raises(InputError, match="unfinished run of other options"):
        tracking(tmp_path, zones=None)
    tracking(tmp_path)
    assert results(tmp_path) == results(whole)


def test_so_has_one_in_which_a_frame_failed(tracking, whole, tmp_path, monkeypatch):
    def size_of(file, calls=iter(range(99)), real=plan.upright_size):  # noqa: B008
        if next(calls) == 2:
            raise InputError("a passing fault")
        return real(file)

    monkeypatch.setattr(plan, "upright_size", size_of)
    with pytest.raises(KeyboardInterrupt):
        tracking(tmp_path, on_progress=stop_at(7))
    assert [line["frame"] for line in lines(tmp_path, "failures.jsonl")] == [1]
    tracking(tmp_path)
    assert results(tmp_path) == results(whole)


def test_parts_and_trackers_that_were_let_go_give_the_same_ids(tracking, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "_TRACKERS_HELD", 0)
    for part in range(2):
        tracking(tmp_path / str(part), part=f"{part}/2")
    for name in ("predictions.jsonl", "events.jsonl"):
        found = [*lines(tmp_path / "0", name), *lines(tmp_path / "1", name)]
        assert sorted(found, key=json.dumps) == sorted(lines(whole, name), key=json.dumps)


def test_a_users_own_events_file_stays(tracking, tmp_path):
    (tmp_path / "events.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"events\.jsonl was not written by dalidet predict"):
        tracking(tmp_path)
    tracking(tmp_path, zones=None, every=8)
    assert (tmp_path / "events.jsonl").read_text() == "mine"


def test_detect_video_gives_the_good_frames_of_a_cut_file_and_then_the_fault(detector, tmp_path):
    write_steady(tmp_path / "whole.mkv")
    (tmp_path / "cut.mkv").write_bytes((content := (tmp_path / "whole.mkv").read_bytes())[: len(content) * 3 // 4])
    numbers = []
    with pytest.raises(InputError, match=r"cut\.mkv"):
        for frame, found in detector.detect_video(tmp_path / "cut.mkv"):
            numbers.append(frame.number)
            assert found.track_ids is None
    assert numbers == list(range(len(numbers))) and 16 < len(numbers) < 32
    np.testing.assert_allclose(found.scores, detector.detect(frame.rgb).scores, atol=1e-3)


def test_the_manuals_examples_run(server, folder, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "c.mp4", "road.mp4")
    for command in "".join(blocks("tracking.md", "sh")).splitlines():
        if command.startswith("dalidet"):
            done = dalidet(*command.split()[1:], "--url", server.grpc_url)
            assert done.status == 0
    assert "Line gate: down 0, up 0" in done.out
    [code], names = blocks("tracking.md", "python"), {}
    exec(code.replace("127.0.0.1:8001", server.grpc_url).replace("=True", f"=True, min_score={least}"), names)
    assert names["frame"].number == 5 and names["found"].track_ids.min() > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--line", "gate=0,300,960"], "--line takes a name and the x and y of each point"),
        (["--line", "0,5,9,5", "--line", "0,7,9,7"], "two lines are called line"),
        (["--zone", "bay=[[0, 0], [50, 50]]"], "zones.bay: a zone has at least three corners"),
        (["--track"], "through a video, and no source is one"),
    ],
)
def test_bad_options_are_refused(server, folder, tmp_path, flags, message):
    done = dalidet("predict", folder / "a.jpg", "--out", tmp_path, "--url", server.grpc_url, *flags)
    assert (done.status, message in done.err) == (2, True)


def test_a_line_beside_the_picture_is_warned_of(tracking, tmp_path, caplog):
    tracking(tmp_path, every=8, lines={"gate": [[0, 300], [960, 300]]})
    assert "nothing can be counted at gate, since the picture has 96 x 64 pixels" in caplog.text


def test_captions_leave_small_objects_in_sight():
    points = [(100 + 18 * column, 100 + 18 * row) for row in range(6) for column in range(12)]
    found = Tracker(100).update(at(*points, size=14), 0)
    picture = np.asarray(TrackPainter(Regions()).draw(Image.new("RGB", (960, 540), "gray"), found, 0, []))
    assert all((picture[y - 4 : y + 4, x - 4 : x + 4] == 128).all(axis=2).mean() > 0.95 for x, y in points)
    assert (picture[:92] != 128).any()  # where there is room, there are captions


def test_the_drawn_counts_change_with_an_event():
    regions, tracker = Regions(lines={"a": [[0, 50], [300, 50]]}), Tracker()
    counter, painter, tallies = Counter(regions.lines, {}), TrackPainter(regions), []
    for frame, y in enumerate(range(10, 100, 20)):
        found = tracker.update(at((250, y)), frame)
        picture = painter.draw(Image.new("RGB", (300, 200)), found, frame, counter.update(found, frame))
        tallies.append(picture.crop((0, 0, 150, 45)).tobytes())
    assert [tally == tallies[0] for tally in tallies] == [True, True, True, False, False]
