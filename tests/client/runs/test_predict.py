"""`dalidet predict` against plain calls of the same server, and `replay --tile`."""

import functools
import http.server
import io
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import xxhash
from PIL import Image
from pycocotools.coco import COCO

from dalidet import InputError
from dalidet.admit.labels import read_npy
from dalidet.builds.inventory import cards_in
from dalidet.client import predict, replay
from dalidet.client.runs.finished import Run
from tests.support.samples import UNDECODABLE, encode, jpeg, npy, picture, png, write_tar
from tests.support.servers import DALIDET, ROOT, dalidet, plain_call, run, wait_for

TIMES_MS = [0, 40, 80, 200, 240, 280, 500, 540, 580, 620]
ON_RAY = """
import sys
from unittest import mock
from tests.support.programs.ray_cluster import Cluster
from tests.support.servers import DALIDET, run

cluster = Cluster()
try:
    with mock.patch("ray._private.node.Node.start_api_server"):  # see ray_cluster.py
        cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False)
    done = run(DALIDET, *sys.argv[1:], "--ray", cluster.address)
    print(done.err)
    sys.exit(done.status)
finally:
    cluster.shutdown()
"""


def lines(out, name="predictions.jsonl"):
    return [json.loads(line) for line in (out / name).read_text().splitlines()]


def places(out):
    return [(line["source"], line["frame"]) for line in lines(out)]


def assert_as_served(line, server, file, frame=None):
    """Batches differ in their last digits, which may swap near ties; so each is sought among the server's."""
    if frame is None:
        answer = plain_call(server, "detect", IMAGE=file)
    else:
        frames = plain_call(server, "detect_video", VIDEO=file, FRAMES=np.int32([[frame]]))
        answer = {name.removeprefix("FRAME_"): rows[0] for name, rows in frames.items()}
    served = np.column_stack([answer["BOXES"][0], 100 * answer["SCORES"][0], answer["CLASSES"][0]])
    assert len(line["detections"]) == answer["COUNT"].item() > 0
    for one in line["detections"][:10]:
        assert np.abs(served - [*one["box_xyxy"], 100 * one["score"], one["class_id"]]).max(axis=1).min() < 0.05


def stop_at(count):
    def stop(done, _):
        if done >= count:
            raise KeyboardInterrupt

    return stop


def write_video(path, **options):
    with av.open(path, "w", **options) as container:
        stream = container.add_stream("h264", width=96, height=64, time_base=Fraction(1, 1000))
        stream.codec_context.time_base = stream.time_base
        for seed, time_ms in enumerate(TIMES_MS):
            frame = av.VideoFrame.from_image(picture(64, 96, seed))
            frame.pts = time_ms
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Three stills, of which one lies on its side and two share a name, a shard of two, and a video."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "sub").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    (folder / "a.jpg").write_bytes(jpeg(seed=1))
    (folder / "sub/a.png").write_bytes(png(70, 50, seed=2))
    (folder / "turned.JPG").write_bytes(encode(picture(60, 100, 3), "JPEG", exif=exif))
    (folder / "notes.txt").write_text("no image")
    (folder / "._a.jpg").write_text("of macOS")
    write_tar(folder / "b.tar", {"cam.1.jpg": jpeg(seed=4), "cam.2.jpg": jpeg(seed=5)})
    write_video(folder / "clip.mkv")
    return folder


@pytest.fixture(scope="module")
def whole(server, mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    done = dalidet("predict", mixed, mixed / "*.jpg", "--out", out, "--url", server.grpc_url, "--min-score", 0)
    assert (done.status, done.err) == (0, "")
    return out


def test_stills_shards_and_frames_get_the_servers_answers(server, repository, mixed, whole):
    stills = {name: (mixed / name).read_bytes() for name in ("a.jpg", "sub/a.png", "turned.JPG")}
    stills |= {"b.tar#cam.1.jpg": jpeg(seed=4), "b.tar#cam.2.jpg": jpeg(seed=5)}
    sizes = [(120, 90), (120, 90), (120, 90), (50, 70), (60, 100)]
    found, frames = lines(whole), decoded(mixed / "clip.mkv")
    assert list(found[0]) == ["source", "frame", "time_s", "width", "height", "checksum", "detections"]
    assert found[0]["checksum"] == xxhash.xxh3_64_hexdigest(Path(found[0]["source"]).read_bytes())
    expected = [(f"{mixed}/{name}", None, None, *size) for name, size in zip(sorted(stills), sizes, strict=True)]
    expected += [(f"{mixed}/clip.mkv", number, ms / 1000, 96, 64) for number, ms in enumerate(TIMES_MS)]
    assert [tuple(line.values())[:5] for line in found] == expected
    for line, name in zip(found, sorted(stills), strict=False):
        assert_as_served(line, server, stills[name])
    summary, card = json.loads((whole / "predict.json").read_text()), cards_in(repository)[""]
    for line, (_, image) in zip(found[len(stills) :], frames[:2], strict=False):
        if (card.device, card.engine) == ("gpu", "compiled"):  # NVDEC's pixels are a level or two from PyAV's
            assert_as_served(line, server, (mixed / "clip.mkv").read_bytes(), line["frame"])
        else:
            assert_as_served(line, server, encode(image))
    assert [summary[key] for key in ("version", "finished", "items", "failed")] == [1, True, 15, 0]
    assert summary["build"]["weights_sha256"] and lines(whole, "failures.jsonl") == []


def test_bad_files_are_listed_and_the_rest_go_on(server, mixed, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    video = (mixed / "clip.mkv").read_bytes()
    bad = {"cut.jpg": jpeg()[:900], "cut.mkv": video[: len(video) * 4 // 5], "empty.png": b"", "no.tar": b"x" * 600}
    bad["pixels.png"] = UNDECODABLE
    odd = os.fsdecode(b"z\xff\n.jpg")
    for name, data in (bad | {odd: jpeg()}).items():
        (folder / name).write_bytes(data)
    os.mkfifo(folder / "pipe.jpg")
    done = dalidet("predict", folder, "--out", out, "--url", server.grpc_url)
    assert (done.status, "cut.jpg: the JPEG file is cut short" in done.err, "and 1 more" in done.err) == (1, True, True)
    assert sorted(Path(line["source"]).name for line in lines(out, "failures.jsonl")) == sorted([*bad, "pipe.jpg"])
    first, *frames = places(out)
    assert first == (str(folder / odd), None)
    assert frames and frames == [(str(folder / "cut.mkv"), number) for number in range(len(frames))]
    for source in (tmp_path / "missing.jpg", out):
        done = dalidet("predict", source, "--out", tmp_path / "other", "--url", server.grpc_url)
        assert (done.status, "there is no image, video or shard" in done.err) == (2, True)


def test_urls_keep_their_queries_secret(server, mixed, whole, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mixed)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        base = f"http://127.0.0.1:{web.server_port}"
        names = ["a.jpg?key=s3cr3t", "a.jpg?key=other", "gone.jpg", "b.tar", "clip.mkv"]
        predict([f"{base}/{name}" for name in names], tmp_path, url=server.grpc_url, min_score=0, every=9)
        web.shutdown()
    stills = [(f"{base}/{name}", None) for name in ("a.jpg", "a.jpg#2", "b.tar#cam.1.jpg", "b.tar#cam.2.jpg")]
    assert places(tmp_path) == [*stills, (f"{base}/clip.mkv", 0), (f"{base}/clip.mkv", 9)]
    assert_as_served(lines(tmp_path)[0], server, jpeg(seed=1))
    assert "404" in lines(tmp_path, "failures.jsonl")[0]["error"]
    assert not any(b"s3cr3t" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("count", [2, 8])
def test_an_interrupted_run_resumes_even_from_half_a_line(server, mixed, whole, tmp_path, count):
    again = functools.partial(predict, mixed, tmp_path, url=server.grpc_url, concurrency=1)
    with pytest.raises(KeyboardInterrupt):
        again(on_progress=stop_at(count))
    begun = (tmp_path / "predictions.jsonl").read_bytes()
    (tmp_path / "predictions.jsonl").write_bytes(begun[:-20])
    with pytest.raises(InputError, match="unfinished run of other options"):
        again(every=2)
    with pytest.raises(InputError, match=r"a\.jpg has changed, or is not among the sources"):
        predict(mixed / "sub", tmp_path, url=server.grpc_url)
    counts = []
    again(on_progress=lambda done, _: counts.append(done))
    assert (places(tmp_path), counts) == (places(whole), list(range(count + 1, 16)))
    assert (tmp_path / "predictions.jsonl").read_bytes().startswith(begun)


def test_an_interrupt_just_after_a_line_is_written_does_not_repeat_it(server, mixed, whole, tmp_path, monkeypatch):
    class Interrupted(io.FileIO):
        def write(self, line):
            super().write(line)
            monkeypatch.undo()
            raise KeyboardInterrupt

    def opened(path, mode="r", *rest, plain=Path.open, **more):
        return Interrupted(path, mode) if mode == "ab" else plain(path, mode, *rest, **more)

    monkeypatch.setattr(Path, "open", opened)
    monkeypatch.setattr("dalidet.client.runs.journal._SAVE_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        predict(mixed, tmp_path, url=server.grpc_url)
    assert places(tmp_path) == places(whole)[:1]
    predict(mixed, tmp_path, url=server.grpc_url)
    assert places(tmp_path) == places(whole)


@pytest.mark.slow
def test_several_processes_killed_midway_write_each_item_once(server, mixed, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    for index in range(300):
        (folder / f"{index:03d}.jpg").write_bytes(jpeg(40 + index % 50, 60))
    command = [DALIDET, "predict", folder, mixed / "b.tar", "--out", out, "--url", server.grpc_url, "--draw"]
    with subprocess.Popen([*command, "--processes", "2"]) as process:
        wait_for(lambda: (out / "predictions.jsonl").exists() and (out / "predictions.jsonl").stat().st_size)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = dalidet(*command[1:], "--processes", 2)
    assert (done.status, "Resuming after" in done.err) == (0, True)
    expected = [(f"{index:03d}.jpg", 40 + index % 50) for index in range(300)]
    expected += [("b.tar#cam.1.jpg", 90), ("b.tar#cam.2.jpg", 90)]
    assert [(Path(line["source"]).name, line["height"]) for line in lines(out)] == expected
    assert len(list((out / "drawn").iterdir())) == 302


@pytest.mark.parametrize(("source", "count"), [("", 2), ("b.tar", 3)])
def test_parts_add_up(server, mixed, whole, tmp_path, source, count):
    for index in range(count):
        predict(mixed / source, tmp_path / str(index), url=server.grpc_url, part=f"{index}/{count}")
    parts = [places(tmp_path / str(index)) for index in range(count)]
    assert parts[0] and parts[1]
    expected = [place for place in places(whole) if source in place[0]]
    assert sorted(itertools.chain(*parts), key=str) == sorted(expected, key=str)


@pytest.mark.slow
def test_on_ray(server, mixed, whole, tmp_path):
    arguments = ["predict", mixed, "--out", tmp_path, "--url", server.grpc_url, "--min-score", 0, "--draw"]
    done = run(sys.executable, "-c", ON_RAY, *arguments, cwd=ROOT)
    assert done.status == 0, done.out + done.err
    assert places(tmp_path) == places(whole)
    assert_as_served(lines(tmp_path)[0], server, jpeg(seed=1))
    assert len(list((tmp_path / "drawn").iterdir())) == 6


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_pack_reads_the_labels_back(server, mixed, whole, tmp_path, label_format):
    least = min(line["detections"][2]["score"] for line in lines(whole)) - 1e-4
    out = tmp_path / "out"
    predict(mixed, out, url=server.grpc_url, labels=label_format, every=5, min_score=least)
    done = dalidet("pack", out / "labels", "--out", tmp_path / "shards")
    assert (done.status, "Packed 7 images" in done.out, "model-labelled" in done.err) == (0, True, True), done.err
    with tarfile.open(tmp_path / "shards/shard-000000.tar") as shard:
        packed = [read_npy(shard.extractfile(name).read()) for name in shard.getnames() if name.endswith(".npy")]
    for line in lines(out):
        rows = np.array([[*one["box_xyxy"], one["class_id"]] for one in line["detections"]])
        rows = rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]
        matches = [np.abs(rows[:, None] - one).max(axis=2) < 0.01 for one in packed if len(one)]
        assert len(rows) and any(match.any(axis=0).all() and match.any(axis=1).all() for match in matches)
    if label_format == "coco":
        assert COCO(out / "labels/annotations.json").dataset["info"]["model_labelled"] is True
    else:
        assert "model_labelled: true" in (out / "labels/data.yaml").read_text()


def test_the_readmes_lines_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Path("photos/a.jpg").write_bytes(jpeg())
    write_video("street.mp4")
    for command in re.findall(r"(?m)^dalidet (predict[^#\n]*)", (ROOT / "README.md").read_text()):
        assert dalidet(*command.split(), "--url", server.grpc_url).status == 0
    assert places(Path("found")) == [("photos/a.jpg", None)]
    assert len(lines(Path("seen"))) == len(decoded("seen/drawn/street.boxes.mp4")) == len(TIMES_MS)


def test_it_draws_and_replaces_only_its_own(server, mixed, tmp_path):
    again = functools.partial(predict, mixed, tmp_path, url=server.grpc_url, every=3, min_score=0)
    (tmp_path / "failures.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"failures\.jsonl was not written by dalidet predict"):
        again()
    assert [path.name for path in tmp_path.iterdir()] == ["failures.jsonl"]
    (tmp_path / "failures.jsonl").unlink()
    again(draw=True, labels="yolo")
    assert len(list((tmp_path / "drawn").glob("*.boxes.jpg"))) == 5
    assert Image.open(tmp_path / "drawn/turned.boxes.jpg").size == (60, 100)
    drawn, plain = decoded(tmp_path / "drawn/clip.boxes.mp4"), decoded(mixed / "clip.mkv")[::3]
    assert [time_s for time_s, _ in drawn] == pytest.approx([time_s for time_s, _ in plain])
    assert np.abs(np.asarray(drawn[1][1], int) - plain[1][1]).mean() > 10  # the codec alone changes about 3
    for name in ("predictions.jsonl", "predict.json", "drawn/a.boxes.jpg", "labels/labels/a.txt"):
        own = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(own + b"\n")
        with pytest.raises(InputError, match=f"{name} was not written by dalidet predict"):
            again(draw=True, labels="yolo", restart=True)
        (tmp_path / name).write_bytes(own)
    (tmp_path / "labels/labels/a.txt").write_text("corrected")
    again()
    assert [len(list((tmp_path / name).iterdir())) for name in ("drawn", "labels/labels")] == [6, 9]


def test_a_live_source_is_written_at_once_and_ends_at_an_interrupt(server, tmp_path):
    video, out, written = write_video(tmp_path / "a.ts").read_bytes(), tmp_path / "out", []

    def camera():
        with suppress(OSError), listener.accept()[0] as viewer:
            while True:
                viewer.sendall(video)
                time.sleep(0.02)

    def watch(done, total):
        written.append(len(lines(out)))
        stop_at(4)(done, total)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=camera, daemon=True).start()
        source = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        summary = predict(source, out, url=server.grpc_url, draw=True, on_progress=watch)
    numbers = [number for _, number in places(out)]
    assert (summary["finished"], summary["items"], numbers) == (True, 4, sorted(set(numbers)))
    assert all(count >= done for done, count in enumerate(written))
    assert summary["dropped"] >= numbers[-1] - 3
    assert len(decoded(next((out / "drawn").iterdir()))) == 4


def test_tiles_in_predict_and_replay(server, tmp_path):
    file, out = jpeg(100, 600), tmp_path / "out"
    shard = write_tar(tmp_path / "a.tar", {"0.jpg": file, "0.npy": npy([[0, 0, 50, 50, 1]]), "1.jpg": file})
    command = ["predict", shard, "--out", out, "--url", server.grpc_url, "--min-score", 0]
    assert dalidet(*command).err.count("--tile") == 1
    plain = lines(out)[0]["detections"]
    assert dalidet(*command, "--tile").err == ""
    tiled = lines(out)[0]["detections"]
    assert len(tiled) > len(plain)
    again = functools.partial(replay, shard, tmp_path / "replay", url=server.grpc_url)
    with pytest.raises(KeyboardInterrupt):
        again(on_progress=stop_at(2))
    with pytest.raises(InputError, match="other options"):
        again(tile=True)
    dalidet("replay", shard, "--out", tmp_path / "replay", "--url", server.grpc_url, "--tile", "--restart")
    assert json.loads((tmp_path / "replay/metrics.json").read_text())["tile"] is True
    scores = Run.load(tmp_path / "replay").records[0].detections.scores
    assert scores.tolist() == pytest.approx([one["score"] for one in tiled], abs=1e-4)


def test_the_list_of_files_is_not_held_in_memory(tmp_path):
    for index in range(3000):
        (tmp_path / f"{index}.jpg").touch()
    script = """import sys, tracemalloc
from dalidet.client.predicting.catalogue import Catalogue
with Catalogue([sys.argv[1] + "/0.jpg"]) as first:  # compiles the regular expressions, once for any number of files
    list(first.entries())
tracemalloc.start()
with Catalogue(sys.argv[1:]) as catalogue:
    print(sum(1 for _ in catalogue.entries()), tracemalloc.get_traced_memory()[1])
"""  # in a process of its own, since tracemalloc also counts what other threads allocate
    count, peak_bytes = map(int, run(sys.executable, "-c", script, tmp_path).out.split())
    assert count == 3000
    assert peak_bytes < 100_000  # their paths alone are three times that
