"""A column that the client has never heard of comes out of every way to get an answer."""

import json

import pytest

from dalidet.client import Detections, Detector, merge, predict, replay
from dalidet.client.runs.finished import Run
from tests.support.gateways import call, gateway_for
from tests.support.models.columns import COLUMNS, assert_columns_follow, build_with_columns
from tests.support.samples import jpeg, npy, write_tar
from tests.support.servers import dalidet, started


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with started(build_with_columns(tmp_path_factory.mktemp("columns"), engine="onnx")) as server:
        yield server.grpc_url


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = {
        f"{key}.{ending}": file
        for key in range(4)
        for ending, file in [("jpg", jpeg(seed=key)), ("npy", npy([[0, 0, 9, 9, 1]]))]
    }
    return write_tar(tmp_path_factory.mktemp("shard") / "a.tar", members)


def check(found):
    assert sorted(found.columns) == sorted(COLUMNS)
    assert_columns_follow(found.scores, found.class_ids, found.columns)


def interrupt(done, _):
    if done == 2:
        raise KeyboardInterrupt


def test_after_thresholds(url, tmp_path):
    with Detector(url) as detector:
        found = detector.detect(jpeg())
    middle = float(found.scores[len(found) // 2])
    (tmp_path / "thresholds.json").write_text(json.dumps({"min_score": middle, "classes": {"0": 1.0}}))
    for least in (middle, dict.fromkeys(found.class_names.values(), middle), tmp_path / "thresholds.json"):
        check(kept := found.above(least))
        assert len(kept) < len(found)


def test_after_tiles(url):
    with Detector(url) as detector:
        whole, found = (detector.detect(jpeg(300, 500), tile=tile) for tile in (False, True))
    assert len(found) > len(whole)
    assert sorted(found.columns) == sorted(COLUMNS)
    # A joined score is a vote of the views, so the columns are checked against the score of the view that gave them.
    assert_columns_follow(found.columns["depth"] / 10, found.class_ids, found.columns)


def test_after_a_resumed_replay_and_a_merge(url, shard, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        replay(shard, tmp_path / "out", url=url, on_progress=interrupt)
    replay(shard, tmp_path / "out", url=url, processes=2)
    merge([tmp_path / "out"], tmp_path / "merged")
    records = [record for name in ("out", "merged") for record in Run.load(tmp_path / name).records]
    assert len(records) == 8
    for record in records:
        check(record.detections)


def test_in_the_json_of_predict_detect_and_the_gateway(url, shard, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        predict(shard, tmp_path / "out", url=url, min_score=0.1, on_progress=interrupt)
    predict(shard, tmp_path / "out", url=url, min_score=0.1)
    answers = list(map(json.loads, (tmp_path / "out/predictions.jsonl").read_text().splitlines()))
    (tmp_path / "a.jpg").write_bytes(jpeg())
    answers += json.loads(dalidet("detect", tmp_path / "a.jpg", "--url", url, "--json", "--min-score", 0.1).out)
    with gateway_for(url) as gateway:
        wanted = answers[-1]["detections"][0]["class_id"]
        answers.append(call(gateway, f"/detect?min_score=0.1&class={wanted}", jpeg())[1])
    assert len(answers) == 6
    for answer in answers:
        check(Detections.from_dicts(answer["detections"]))
