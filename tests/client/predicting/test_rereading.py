"""What is read twice, to draw, to label or to resume, must be the same both times."""

import functools
import os

import pytest
from PIL import Image
from pycocotools.coco import COCO

from dalidet import InputError
from dalidet.client import predict
from tests.client.runs.test_predict import lines, stop_at, write_video
from tests.data.remote.test_object_stores import s3, upload  # noqa: F401
from tests.data.shards.test_shards import web_server
from tests.support.samples import jpeg, png, write_tar


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("is_gone", [False, True])
def test_what_a_second_reading_lacks_is_a_failure(server, tmp_path, is_remote, is_gone):
    out, names = tmp_path / "out", ["a.jpg", "kept.jpg", "b.tar", "clip.mkv"]
    for name in names[:2]:
        (tmp_path / name).write_bytes(jpeg())
    write_tar(tmp_path / "b.tar", {"0.jpg": jpeg(), "1.jpg": jpeg()})
    write_video(tmp_path / "clip.mkv")

    def spoil(done, _):
        for path in (tmp_path / name for name in names if done == 14 and name != "kept.jpg"):
            if is_gone:
                path.unlink()
            else:
                path.write_bytes(path.read_bytes() + b"\0")

    with web_server(tmp_path) as site:
        sources = [f"{site if is_remote else tmp_path}/{name}" for name in names]
        summary = predict(sources, out, url=server.grpc_url, draw=True, labels="coco", on_progress=spoil)
    failures = [(one["source"].rpartition("/")[2], *one["error"].split(",")) for one in lines(out, "failures.jsonl")]
    assert [one[:2] for one in failures] == [
        ("clip.mkv", "the drawn video lacks 10 pictures"),
        ("a.jpg", "the data set lacks 1 picture"),
        ("b.tar", "the data set lacks 2 pictures"),
        ("clip.mkv", "the data set lacks 10 pictures"),
    ]
    assert all(("changed" if not is_gone else "404" if is_remote else "No such file") in one[2] for one in failures)
    assert (summary["items"], summary["failed"], summary["account"]["failed"]) == (14, 4, 3)
    assert [one["file_name"] for one in COCO(out / "labels/annotations.json").imgs.values()] == ["images/kept.jpg"]


def test_a_cut_video_is_one_failure_however_often_it_is_read(server, tmp_path):
    video = write_video(tmp_path / "cut.mkv")
    os.truncate(video, video.stat().st_size * 4 // 5)
    summary = predict(video, tmp_path / "out", url=server.grpc_url, draw=True, labels="yolo")
    assert (summary["failed"], summary["items"]) == (1, len(list((tmp_path / "out/labels/images").iterdir())))


def test_resuming_with_more_files_overwrites_no_drawing(server, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    again = functools.partial(predict, folder, out, url=server.grpc_url, draw=True, concurrency=1)
    (folder / "a.png").write_bytes(png(40, 41))
    write_tar(folder / "s.tar", {"0.jpg": jpeg(40, 42), "1.jpg": jpeg(40, 43)})
    with pytest.raises(KeyboardInterrupt):
        again(on_progress=stop_at(2))
    (folder / "A.jpg").write_bytes(jpeg(40, 44))
    write_tar(folder / "S.tar", {"0.jpg": jpeg(40, 45)})
    with pytest.raises(KeyboardInterrupt):
        again(on_progress=stop_at(3))
    (folder / "a.jpg").write_bytes(jpeg(40, 46))
    again()
    widths = {path.name: Image.open(path).width for path in (out / "drawn").iterdir()}
    assert sorted(widths.values()) == [41, 42, 43, 44, 45, 46]
    assert [widths[f"{stem}.boxes.jpg"] for stem in ("a", "s@000000", "s@000001")] == [41, 42, 43]


@pytest.mark.parametrize("is_in_bucket", [False, True])
@pytest.mark.parametrize("name", ["a.jpg", "a.tar"])
def test_resuming_notices_a_remote_file_that_has_changed(server, upload, tmp_path, is_in_bucket, name):  # noqa: F811
    def store(seed):
        (tmp_path / "a.jpg").write_bytes(jpeg(seed=seed))
        write_tar(tmp_path / "a.tar", {"0.jpg": jpeg(seed=seed)})
        (tmp_path / "b.jpg").write_bytes(jpeg())
        for path in tmp_path.glob("?.*"):
            os.utime(path, (0, 0))
        return upload({path.name: path.read_bytes() for path in tmp_path.glob("?.*")})

    with web_server(tmp_path) as site:
        bucket = store(1)
        sources = f"{bucket if is_in_bucket else site}/{{{name},b.jpg}}"
        again = functools.partial(predict, sources, tmp_path / "out", url=server.grpc_url, concurrency=1)
        with pytest.raises(KeyboardInterrupt):
            again(on_progress=stop_at(1))
        store(2)
        with pytest.raises(InputError, match=f"{name} has changed"):
            again()
        store(1)
        counts = []
        again(on_progress=lambda done, _: counts.append(done))
    assert counts == [2]
