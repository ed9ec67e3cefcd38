"""`dalidet cameras` and live `predict`, on a model that finds a white square and scenes whose crossings are known."""

import contextlib
import itertools
import json
import logging
import os
import re
import resource
import shlex
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from datetime import datetime

import numpy as np
import pytest
import yaml

from dalidet import InputError
from dalidet.client import Detector, predict, watch_cameras
from dalidet.client.cameras.alone import OneCamera
from dalidet.client.cameras.results import Position
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling
from dalidet.machine import free_ports
from dalidet.server import serve
from tests.client.runs.test_predict import decoded, lines
from tests.support.data.scenes import LINE, SceneCamera
from tests.support.data.scenes import scene as picture_at
from tests.support.data.videos import camera as rtsp_camera
from tests.support.data.videos import number_in
from tests.support.models.onnx_models import BrightBox, save_onnx
from tests.support.servers import DALIDET, ROOT, blocks, dalidet, descendants, is_running, started, wait_for

PERIOD_S = 2.0
BAY = [[0, 0], [96, 0], [96, 64], [0, 64]]


@pytest.fixture(scope="module")
def bright_repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bright")
    model = save_onnx(folder / "a.onnx", "end_to_end", model=BrightBox())
    assert dalidet("build", "--model", model, "--out", folder / "repository", "--device", "cpu").status == 0
    return folder / "repository"


@pytest.fixture(scope="module")
def url(bright_repository):
    with started(bright_repository, only=["detect"]) as server:
        yield server.grpc_url


@pytest.fixture
def scene():
    with SceneCamera(period_s=PERIOD_S) as camera:
        yield camera


@pytest.fixture
def off():
    """The port of a camera that is off. It is bound, so that no other test's server takes it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dalidet"), "propagate", False)  # or pytest may hear each line twice
    return caplog


def table(name, url, more=""):
    return f'[cameras.{name}]\nurl = "{url}"\nlines.middle = {LINE}\n{more}\n'


def stored(out, kind, camera="*", **wanted):
    texts = (path.read_text() for path in sorted(out.glob(f"{kind}/*.{camera}.jsonl")))
    found = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
    return [line for line in found if wanted.items() <= line.items()]


def seconds_of(line):
    return datetime.fromisoformat(line["time"]).timestamp()


def track_ids(frames):
    return {one["track_id"] for line in frames for one in line["detections"]}


@contextlib.contextmanager
def service(folder, url, *flags, command=("cameras", "cameras.toml", "--out", "seen")):
    """Its messages are in the file `log`."""
    with (folder / "log").open("w") as log:
        words = [DALIDET, *command, "--url", url, "--metrics-port", "0", "--processes", "1", *flags]
        with subprocess.Popen(words, cwd=folder, stderr=log, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def metrics(folder):
    address = re.search(r"Metrics: (http://127\.0\.0\.1:\S+)", (folder / "log").read_text())[1]
    with urllib.request.urlopen(address) as answer:
        return answer.read().decode()


def test_the_readmes_lines_count_crossings_through_an_edit_and_a_kill(url, scene, off, tmp_path):
    [block] = [
        one for one in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S) if "cameras" in one
    ]
    write, watch, read = block.strip().split("\n")
    write = re.sub(r"rtsp://[^\"]*", scene.url, re.sub(r"\[\[.*\]\]", str(LINE), write))
    subprocess.run(["bash", "-c", write], cwd=tmp_path, check=True)
    file, out, command = tmp_path / "cameras.toml", tmp_path / "seen", shlex.split(watch, comments=True)[1:]
    with service(tmp_path, url, command=command) as process:
        wait_for(lambda: stored(out, "frames"))
        good = file.read_text() + table("yard", f"rtsp://me:SECRET@127.0.0.1:{off}/a")
        file.write_text(good + 'classes = ["unicorn"]')
        wait_for(lambda: "the model has no class called unicorn" in (tmp_path / "log").read_text())
        file.write_text(good)
        wait_for(lambda: stored(out, "gaps", "yard", cause="camera", detail="Connection refused"))
        wait_for(lambda: stored(out, "events"))
        shown, workers, log = metrics(tmp_path), descendants(process.pid), (tmp_path / "log").read_text()
    assert scene.viewers == 1
    assert 'dalidet_camera_up{camera="gate"} 1.0' in shown and 'dalidet_camera_up{camera="yard"} 0.0' in shown
    assert 'dalidet_camera_crossings_total{camera="gate",class="cat",direction="right",line="entry"}' in shown
    wait_for(lambda: not any(map(is_running, workers)))
    before, kept = stored(out, "frames"), {path: path.read_bytes() for path in out.glob("*/*.jsonl")}

    with service(tmp_path, url, command=command) as process:
        wait_for(lambda: track_ids(stored(out, "frames")[len(before) :]))
        process.terminate()
        assert process.wait() == 0
    assert all(path.read_bytes().startswith(text[: text.rfind(b"\n") + 1]) for path, text in kept.items())
    frames, gaps = stored(out, "frames"), stored(out, "gaps", "gate")
    assert all(a["frame"] < b["frame"] and a["time"] < b["time"] for a, b in itertools.pairwise(frames))
    assert not track_ids(before) & track_ids(frames[len(before) :])
    assert {(line["model_version"], line["width"], line["delay_ms"] > 0) for line in frames} == {(1, 96, True)}
    assert [line["since"] for line in gaps if line["gap"] == "up"] == [None, before[-1]["time"]]
    assert [line["detail"] for line in gaps if line["gap"] == "down"] == ["starting", "starting", "stopped"]
    printed = subprocess.run(["bash", "-c", read], cwd=tmp_path, capture_output=True, text=True).stdout
    events = list(map(json.loads, printed.splitlines()))
    assert {(line["camera"], line["line"], line["direction"]) for line in events} == {("gate", "entry", "right")}
    assert len({line["track_id"] for line in events}) == len(events)
    assert "SECRET" not in shown + log + "".join(path.read_text() for path in out.glob("*/*.json*"))


def test_python_gets_each_cameras_own_classes_and_rate(url, scene, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    others = table("dogs", scene.url, 'classes = ["dog"]') + table("sure", scene.url, "thresholds = { cat = 0.95 }")
    (tmp_path / "cameras.toml").write_text(table("gate", scene.url) + table("slow", scene.url, "rate = 4") + others)
    seen = []

    def watch(*arguments, **options):
        with contextlib.closing(watch_cameras(*arguments, **options, processes=1)) as found:
            for line in found:
                seen.append(line)
                if sum(one.get("frame") is not None for one in seen) > 150:
                    yield line

    monkeypatch.setattr("dalidet.client.watch_cameras", watch)
    exec(blocks("cameras.md", "python")[0].replace("127.0.0.1:8001", url), {})
    assert capsys.readouterr().out.endswith(" cat right\n")
    frames = {name: [one for one in seen if one["camera"] == name and "frame" in one] for name in ("gate", "slow")}
    assert min(b["frame"] - a["frame"] for a, b in itertools.pairwise(frames["slow"])) in (3, 4, 5)
    assert min(track_ids(frames["gate"])) > 10**11
    assert {line["camera"] for line in seen if line.get("detections")} == {"gate", "slow"}
    assert {line["camera"] for line in seen if line["type"] == "frame"} == {"gate", "slow", "dogs", "sure"}


def test_a_wrong_start_says_why(url, scene, tmp_path):
    (file := tmp_path / "cameras.toml").write_text(table("gate", scene.url, 'classes = ["Cat", "dog"]'))
    for arguments, message in [
        ([file], "camera gate: the model has no class called Cat"),
        ([file, "--keep-days", 0], "--keep-days needs a number above 0"),
        (["rtsp://me:SECRET@127.0.0.1/a"], "for one address, use dalidet predict"),
    ]:
        done = dalidet("cameras", *arguments, "--out", tmp_path / "seen", "--url", url)
        assert (done.status, message in done.err, "SECRET" in done.err) == (2, True, False), done.err
    assert not (tmp_path / "seen").exists()


def test_a_camera_that_changes_its_size_or_freezes_with_its_sound_on(url, scene, monkeypatch, said):
    monkeypatch.setattr("dalidet.data.video.live._SILENCE_S", 1.0)
    camera = Camera(url=scene.url, lines={"middle": LINE})
    with OneCamera(camera, Address([url], "", None, 60), Handling(), Position()) as source:
        results = iter(source)
        assert next(results).frame.size_hw == (64, 96)
        scene.size_hw = (256, 384)  # in which the square never comes as far left as the line's own pixels
        next(one for one in results if one.frame.size_hw == (256, 384))
        assert next(one for one in results if one.events).events[0].event.direction == "right"
        scene.is_frozen = True
        wait_for(lambda: "its picture has stopped" in said.text)
        scene.is_frozen, thawed_s = False, time.time()
        next(one for one in results if one.frame and one.frame.utc_s > thawed_s)


def test_python_gets_a_live_frame_in_tiles_with_its_picture(url, scene):
    scene.size_hw = (128, 192)
    with Detector(url) as detector, contextlib.closing(detector.detect_video(scene.url, track=True, tile=True)) as live:
        frame, found = next(one for one in live if len(one[1]))
    rows, columns = np.nonzero(frame.rgb[..., 1] > 180)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert np.abs(found.boxes_xyxy - expected).max(axis=1).min() <= 2


def test_a_slow_reader_of_rtsp_gets_new_frames_through_a_restart(url, said):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as stack:
        port = first.enter_context(rtsp_camera())
        camera = Camera(url=f"rtsp://user:s3cret@127.0.0.1:{port}/door")
        handling = Handling(every=2, tracks=False, wants_pictures=True)
        source = stack.enter_context(OneCamera(camera, Address([url], "", None, 60), handling, Position()))
        stack.callback((deadline := threading.Timer(60, source.close)).cancel)
        deadline.start()
        stream, before, after = (result.frame for result in source), [], []
        while not source.dropped:
            before.append(next(stream))
            time.sleep(0.2)
        first.close()
        time.sleep(0.4)  # the first attempt to reconnect is refused
        stack.enter_context(rtsp_camera(port, first=200))
        while len(after) < 3:
            frame = next(stream)
            (before if number_in(frame.rgb) == frame.number % 256 else after).append(frame)
    taken = before + after
    assert before[2].time_s - before[1].time_s == pytest.approx((before[2].number - before[1].number) / 100)
    assert len({(number_in(frame.rgb) - frame.number) % 256 for frame in after}) == 1
    assert all(b.number > a.number and b.time_s > a.time_s for a, b in itertools.pairwise(taken))
    assert after[0].time_s - before[-1].time_s > 0.4
    assert {frame.number % 2 for frame in taken} == {0}
    due = len(range(0, source._watch.pacer.next_number, 2))  # one may be under way as it closes
    assert due - len(taken) - source.dropped in (0, 1)
    assert f"lost rtsp://127.0.0.1:{port}/door" in said.text and "s3cret" not in said.text


def test_a_camera_that_never_gave_a_frame_is_an_error_without_its_password(url, off):
    def failure(port, path):
        with Detector(url) as detector, pytest.raises(InputError) as caught:
            next(detector.detect_video(f"rtsp://u:s3cret@127.0.0.1:{port}/{path}"))
        assert caught.value.__context__ is None
        return str(caught.value).removeprefix(f"cannot read rtsp://127.0.0.1:{port}/{path}: ")

    with rtsp_camera() as port:
        assert "401 Unauthorized" in failure(port, "locked")
    assert failure(off, "door") == "Connection refused"


def test_predict_counts_and_draws_a_live_source_and_uses_no_id_twice(url, scene, tmp_path):
    def record(count):
        def stop(*_):
            if len(lines(tmp_path, "events.jsonl")) >= count:
                raise KeyboardInterrupt

        return predict(scene.url, tmp_path, url=url, lines={"middle": LINE}, draw=True, on_progress=stop)

    record(1)
    before = lines(tmp_path)
    summary, events = record(2), lines(tmp_path, "events.jsonl")
    assert summary["counts"] == {scene.url: {"lines": {"middle": {"left": 0, "right": len(events)}}, "zones": {}}}
    assert not track_ids(before) & track_ids(lines(tmp_path)[len(before) :])
    assert {line["track_id"] for line in events} <= track_ids(lines(tmp_path))
    picture = np.asarray(decoded(min((tmp_path / "drawn").iterdir()))[0][1], int)
    assert (picture[:, 46:50, 0] - picture[:, 46:50, 2]).max() > 60  # the line, in yellow
    with pytest.raises(InputError, match=r"other options \(track, lines, zones\)"):
        predict(scene.url, tmp_path, url=url)


@pytest.mark.slow
def test_the_service_waits_for_its_server_and_follows_a_rollout_a_full_disk_and_a_crash(
    bright_repository, scene, tmp_path
):
    repository, out, [port] = tmp_path / "repository", tmp_path / "seen", free_ports("127.0.0.1", 1)
    subprocess.run(["cp", "-r", bright_repository, repository], check=True)
    second = save_onnx(tmp_path / "b.onnx", "end_to_end", model=BrightBox(0.8))
    assert dalidet("build", "--model", second, "--out", repository, "--new-version", "--device", "cpu").status == 0
    (tmp_path / "cameras.toml").write_text(table("a", scene.url) + table("b", scene.url))
    with service(tmp_path, f"127.0.0.1:{port}") as process:
        wait_for(lambda: stored(out, "gaps", "a", gap="dropped", cause="server"))
        with serve(repository, grpc_port=port, http_port=0, metrics_port=0, watch=True) as server:
            wait_for(lambda: track_ids(stored(out, "frames", model_version=1)))
            assert dalidet("rollout", 2, "--model-repository", repository, "--url", server.grpc_url).status == 0
            wait_for(lambda: track_ids(stored(out, "frames", model_version=2)))
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))  # no file may grow
            full_s = time.time() + 0.5
            wait_for(lambda: 'dalidet_camera_up{camera="a"} 0.0' in metrics(tmp_path))
            time.sleep(1.5 * PERIOD_S)
            freed_s = time.time()
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            wait_for(lambda: stored(out, "gaps", "a", gap="down", cause="disk"))
            wait_for(lambda: any(full_s < seconds_of(line) < freed_s for line in stored(out, "events")))
            [worker] = descendants(process.pid)
            os.kill(worker, signal.SIGKILL)
            wait_for(lambda: len(stored(out, "gaps", gap="down", detail="its process has ended")) == 2)
            count = len(stored(out, "frames", "b"))
            wait_for(lambda: len(stored(out, "frames", "b")) > count and len(descendants(process.pid)) == 2)
    scores = {(line["model_version"], one["score"]) for line in stored(out, "frames") for one in line["detections"]}
    assert scores == {(1, 0.9), (2, 0.8)}


@pytest.mark.slow
def test_the_containers_own_command_prints_lines_until_its_reader_has_enough(url, scene, tmp_path):
    pod = yaml.safe_load((ROOT / "deploy/cameras/stateful-set.yaml").read_text())["spec"]["template"]["spec"]
    words = pod["containers"][0]["args"]
    composed = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["gpu-cameras"]["command"]
    assert set(composed) - set(words) == {"--url=gpu:8001"}
    command = [word.replace("/cameras/", "").replace("/seen", "-").replace("$(PART)", "0") for word in words[1:]]
    (tmp_path / "cameras.toml").write_text(table("gate", scene.url))
    with service(tmp_path, url, command=[word for word in command if not re.match("--url|--metrics", word)]) as process:
        assert "frame" in (json.loads(line)["type"] for line in process.stdout)
        process.stdout.close()
        assert process.wait() == 0
    assert {path.name for path in tmp_path.iterdir()} == {"cameras.toml", "log"}


def parked(_, period_s, size_hw):
    return picture_at(period_s / 4, period_s, size_hw)


def assert_each_entry_has_one_exit(events, frames):
    """The object never leaves, so each visit ends at the last frame that shows its track."""
    assert [line["direction"] for line in events] == ["enter", "exit"] * (len(events) // 2)
    for entry, leaving in zip(events[::2], events[1::2], strict=True):
        last = [line for line in frames if entry["track_id"] in track_ids([line])][-1]
        assert (leaving["track_id"], leaving["zone"]) == (entry["track_id"], "bay")
        assert seconds_of(leaving) == pytest.approx(seconds_of(last), abs=0.01)
        assert leaving["duration_s"] == pytest.approx(seconds_of(last) - seconds_of(entry), abs=0.01)


def test_an_object_in_a_zone_gets_its_exit_after_a_crash_and_after_a_kill(url, tmp_path):
    out = tmp_path / "seen"

    def wait_for_entries(count):
        wait_for(lambda: len(stored(out, "events", direction="enter")) == count)
        frames = len(stored(out, "frames"))
        wait_for(lambda: len(stored(out, "frames")) > frames + 2)

    with SceneCamera(picture=parked) as camera:
        (tmp_path / "cameras.toml").write_text(f'[cameras.gate]\nurl = "{camera.url}"\nzones.bay = {BAY}')
        with service(tmp_path, url) as process:
            wait_for_entries(1)
            os.kill(*descendants(process.pid), signal.SIGKILL)
            wait_for_entries(2)
        with service(tmp_path, url):
            wait_for_entries(3)
    assert_each_entry_has_one_exit(stored(out, "events")[:-1], stored(out, "frames"))
    assert len(stored(out, "events")) == 5


def test_predict_writes_the_exit_that_a_killed_run_could_not(url, tmp_path):
    def record(events, ending):
        def stop(count, _):
            if count > 5 and len(lines(tmp_path, "events.jsonl")) >= events:
                raise ending

        return predict(camera.url, tmp_path, url=url, zones={"bay": BAY}, on_progress=stop)

    with SceneCamera(picture=parked) as camera:
        with pytest.raises(MemoryError):
            record(1, MemoryError)
        assert len(lines(tmp_path, "events.jsonl")) == 1
        before, summary = lines(tmp_path), record(3, KeyboardInterrupt)
    assert summary["counts"][camera.url]["zones"] == {"bay": {"enter": 2, "exit": 2}}
    entry, leaving = lines(tmp_path, "events.jsonl")[:2]
    assert [leaving[key] for key in ("direction", "track_id")] == ["exit", entry["track_id"]]
    assert (leaving["frame"], leaving["time_s"]) == (before[-1]["frame"], before[-1]["time_s"])
    assert leaving["duration_s"] == pytest.approx(leaving["time_s"] - entry["time_s"], abs=0.001)
