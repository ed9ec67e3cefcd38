"""Web addresses that send video without end are live sources, and those that end are files."""

import itertools
import json
from contextlib import closing

import pytest

from dalidet import InputError
from dalidet.client import predict
from dalidet.data.media import Kind, identify
from dalidet.data.remote import cameras
from dalidet.data.video import frames
from tests.client.runs.test_predict import lines, stop_at
from tests.support.data.videos import jpeg_parts, number_in, web_camera, write_steady
from tests.support.samples import jpeg

MULTIPART = "multipart/x-mixed-replace; boundary=frame"


def test_a_camera_is_recorded_under_any_name_without_its_password(server, detector, tmp_path):
    with web_camera(jpeg_parts, MULTIPART, password="s3/cret") as site:
        camera = site.replace("//", "//me:s3%2Fcret@")
        for name in ("video.mjpg", "?action=stream", "faststream.jpg"):
            summary = predict(f"{camera}/{name}", tmp_path, url=server.grpc_url, on_progress=stop_at(2), restart=True)
            assert (summary["items"], summary["failed"], "dropped" in summary) == (2, 0, True)
            assert "cret" not in json.dumps([summary, lines(tmp_path)])
        wrong = f"{site.replace('//', '//me:wrong@')}/video"
        assert identify(wrong) == Kind.LIVE
        with pytest.raises(InputError, match=f"cannot read {site}/video: Unauthorized"):
            next(detector.detect_video(wrong))


def test_a_camera_among_images_is_one_failure(server, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    with web_camera(jpeg_parts, MULTIPART) as site:
        assert predict([tmp_path / "a.jpg", f"{site}/b.jpg"], tmp_path / "out", url=server.grpc_url)["items"] == 1
    assert "is a live camera, not a file" in lines(tmp_path / "out", "failures.jsonl")[0]["error"]


@pytest.mark.parametrize("kind", ["multipart", "jpegs", "ts"])
def test_an_endless_stream_gives_its_own_frames(detector, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(cameras, "_WATCH_S", 0.2)
    video = write_steady(tmp_path / "a.ts").read_bytes()
    parts, content_type = {
        "multipart": (jpeg_parts, MULTIPART),
        "jpegs": (lambda: (part.partition(b"\r\n\r\n")[2] for part in jpeg_parts()), "video/x-motion-jpeg"),
        "ts": (lambda: itertools.repeat(video), "video/mp2t"),
    }[kind]
    with web_camera(parts, content_type) as site, closing(detector.detect_video(f"{site}/a.ts")) as live:
        assert identify(f"{site}/a.ts") == Kind.LIVE
        found = [frame for frame, _ in itertools.islice(live, 4)]
    assert [number_in(one.rgb) for one in found] == [one.number % (40 if kind == "ts" else 256) for one in found]
    assert all(first.time_s < second.time_s for first, second in itertools.pairwise(found))


def test_a_stream_that_ends_is_a_file_though_it_gives_no_length(tmp_path):
    video = write_steady(tmp_path / "a.ts").read_bytes()
    with web_camera(lambda: [video[:999], video[999:]], "video/mp2t") as site:
        assert identify(f"{site}/a.ts") == Kind.VIDEO
        assert [number_in(frame.rgb) for frame in frames(f"{site}/a.ts")] == list(range(40))
