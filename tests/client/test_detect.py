"""`dalidet detect`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dalidet.cli.commands import detect
from dalidet.client.report.drawing import draw
from tests.support.samples import jpeg, png
from tests.support.servers import dalidet


def test_json_holds_what_the_api_returns(server, detector, tmp_path):
    (tmp_path / "a b.jpg").write_bytes(jpeg())
    expected = detector.detect(jpeg())
    floor = float(expected.scores[4:6].mean())
    done = dalidet("detect", tmp_path / "a b.jpg", "--url", server.grpc_url, "--json", "--min-score", floor)
    [result] = json.loads(done.out)
    assert done.status == 0
    np.testing.assert_allclose([one["box_xyxy"] for one in result["detections"]], expected.boxes_xyxy[:5], atol=0.01)
    names = [detector.class_names[number] for number in expected.class_ids[:5]]
    assert [one["class_name"] for one in result["detections"]] == names


def test_a_bad_file_fails_alone_and_names_stay_text(server, tmp_path):
    (tmp_path / "[red]good.jpg").write_bytes(jpeg())
    (tmp_path / "bad.jpg").write_bytes(b"oops")
    done = dalidet("detect", *sorted(tmp_path.iterdir()), "--url", server.grpc_url, "--min-score", 0)
    assert done.status == 1
    assert done.out.count("[red]good.jpg") == 20
    assert "bad.jpg: IMAGE: the file is not an image" in done.err


def test_draw_marks_the_box_and_overwrites_no_picture(server, detector, tmp_path):
    (tmp_path / "a.png").write_bytes(png(400, 500))
    (tmp_path / "a.jpg").write_bytes(jpeg())
    found = detector.detect(png(400, 500))
    flags = ["--url", server.grpc_url, "--min-score", found.scores[:2].mean(), "--draw", tmp_path]
    assert dalidet("detect", tmp_path / "a.png", tmp_path / "a.jpg", *flags).status == 0

    drawn = np.asarray(Image.open(tmp_path / "a.boxes.jpg"), float)
    rows, columns = np.nonzero(np.abs(drawn - Image.open(tmp_path / "a.png")).max(axis=2) > 50)
    x1, _, _, y2 = found.boxes_xyxy[0]
    assert abs(rows.max() - y2) < 4
    assert abs(columns[rows > y2 - 6].min() - x1) < 4
    assert Image.open(tmp_path / "a-2.boxes.jpg").size == (120, 90)


@pytest.mark.parametrize("name", ["two\nlines", "two\r\nlines\n", "two\0lines", "two\ud800lines"])
def test_a_class_name_is_drawn_on_one_line(detector, name):
    found = detector.detect(jpeg())
    drawn, expected = (
        draw(jpeg(), replace(found, class_names=dict.fromkeys(range(5), one))) for one in (name, "two lines")
    )
    assert drawn.tobytes() == expected.tobytes()


def test_the_longest_file_names_are_drawn_under_shorter_ones(server, tmp_path):
    images = [tmp_path / f"{stem}.jpg" for stem in ("x" * 250, "x" * 249 + "y", "é" * 125)]
    for image in images:
        image.write_bytes(jpeg())
    done = dalidet("detect", *images, "--url", server.grpc_url, "--json", "--draw", tmp_path / "out")
    assert (done.status, [result["image"] for result in json.loads(done.out)]) == (0, list(map(str, images)))
    names = {"x" * 245 + ".boxes.jpg", "x" * 243 + "-2.boxes.jpg", "é" * 122 + ".boxes.jpg"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*names, ".dalidet-detect.json"}


def test_a_picture_that_cannot_be_saved_costs_no_detections(server, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(detect, "save_drawn", full_disk)
    (tmp_path / "a.jpg").write_bytes(jpeg())
    done = dalidet(
        "detect", tmp_path / "a.jpg", "--url", server.grpc_url, "--json", "--min-score", 0, "--draw", tmp_path
    )
    [result] = json.loads(done.out)
    assert (done.status, len(result["detections"]), "No space left" in result["error"]) == (1, 20, True)


def test_tile_gives_what_the_api_gives_and_is_otherwise_mentioned_once(server, detector, tmp_path):
    small, wide, again = (tmp_path / name for name in ("small.png", "wide.png", "again.png"))
    for path, width in ((small, 500), (wide, 640), (again, 640)):
        path.write_bytes(png(100, width))
    flags = ["--url", server.grpc_url, "--json", "--min-score", 0]
    assert dalidet("detect", small, *flags).err == ""
    plain = dalidet("detect", small, wide, again, *flags)
    assert (plain.status, plain.err.count("--tile"), len(json.loads(plain.out))) == (0, 1, 3)
    assert "wide.png: a picture of 640 x 100 pixels is shrunk 5 times" in plain.err

    tiled, expected = dalidet("detect", wide, "--tile", *flags), detector.detect(wide, tile=True)
    assert (tiled.status, tiled.err) == (0, "")
    scores = [one["score"] for one in json.loads(tiled.out)[0]["detections"]]
    assert len(scores) > 20
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("my photos", "folder"), ("my clip.MP4", "video")])
def test_a_folder_or_a_video_points_to_predict(server, tmp_path, name, kind):
    path = tmp_path / name
    path.mkdir() if kind == "folder" else path.touch()
    done = dalidet("detect", path, "--url", server.grpc_url)
    assert done.status == 2
    assert f"is a {kind}, and detect takes image files; run: dalidet predict '{path}' --out DIR" in done.err
