"""Running a command again into the same folder loses nothing."""

import json

import pytest

from dalidet.client import compare, merge, predict, replay, verify
from tests.support.samples import jpeg

COMMANDS = {"replay": replay, "verify": verify, "predict": predict}


def results(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "unfinished" not in str(path.relative_to(folder)))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fail_at_the_third(done, _):
    if done == 3:
        raise ConnectionError


@pytest.mark.parametrize("name", COMMANDS)
def test_old_results_stay_until_the_new_ones_are_whole(server, shards, tmp_path, name):
    options = {"url": server.grpc_url} | ({"draw": True, "min_score": 0} if name == "predict" else {})
    COMMANDS[name](shards / "val-20.tar", tmp_path, **options)
    before = results(tmp_path)
    with pytest.raises(ConnectionError):
        COMMANDS[name](shards / "val-33.tar", tmp_path, on_progress=fail_at_the_third, **options)
    assert results(tmp_path) == before

    counts = []
    summary = COMMANDS[name](
        shards / "val-33.tar", tmp_path, on_progress=lambda done, _: counts.append(done), **options
    )
    assert (summary.get("samples") or summary["items"], counts[0]) == (7, 1 if name == "verify" else 4)
    assert not list(tmp_path.glob("*unfinished*"))
    if name == "predict":
        assert len((tmp_path / "predictions.jsonl").read_text().splitlines()) == 7
        assert [path.name[:7] for path in (tmp_path / "drawn").iterdir()] == ["val-33@"] * 7


def test_the_results_before_a_failed_rerun_still_merge_and_compare(server, shards, tmp_path, caplog):
    metrics = replay(shards, tmp_path / "out", url=server.grpc_url, limit=6)
    with pytest.raises(ConnectionError):
        replay(shards, tmp_path / "out", url=server.grpc_url, on_progress=fail_at_the_third)
    assert merge([tmp_path / "out"], tmp_path / "merged")["ap"] == metrics["ap"]
    assert compare(tmp_path / "out", tmp_path / "merged", tmp_path / "comparison")["difference"] == 0


def test_predict_leaves_the_labels_and_drawings_that_it_was_not_asked_for(server, tmp_path):
    (photo := tmp_path / "a.jpg").write_bytes(jpeg())
    out = tmp_path / "out"
    predict(photo, out, url=server.grpc_url, draw=True, labels="coco", min_score=0)
    extras = {name: data for name, data in results(out).items() if "/" in name}
    assert sorted(extras) == ["drawn/a.boxes.jpg", "labels/annotations.json", "labels/images/a.jpg"]
    predict(photo, out, url=server.grpc_url, min_score=1)
    assert results(out).items() > extras.items()
    assert json.loads((out / "predictions.jsonl").read_text())["detections"] == []
    predict(photo, out, url=server.grpc_url, labels="yolo")  # they are still known as its own
    assert sorted(path.name for path in (out / "labels").iterdir()) == ["data.yaml", "images", "labels"]
