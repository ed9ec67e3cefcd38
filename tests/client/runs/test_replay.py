"""Replays through the live server, scored again by pycocotools."""

import json
import sys

import numpy as np
import pytest
import webdataset

from dalidet import InputError, ServerError
from dalidet.builds.inventory import cards_in
from dalidet.client import replay
from dalidet.machine import free_ports
from tests.support import references
from tests.support.models.detectors import CLASS_NAMES
from tests.support.samples import UNDECODABLE, jpeg, members_of, npy, write_tar
from tests.support.servers import dalidet, run

FIGURES = {"ap": 0, "ap50": 1, "ap75": 2, "ap_small": 3, "ap_medium": 4, "ar100": 8}


def assert_scored_as_pycocotools(metrics, truth, detections):
    stats = references.coco_stats(truth, detections)
    assert 0.05 < stats[0] < 0.95
    for name, index in FIGURES.items():
        assert (metrics[name] if metrics[name] is not None else -1) == pytest.approx(stats[index], abs=5e-4)


def test_shards_from_the_webdataset_library_replay_without_pack(server, repository, labelled, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "val-%02d.tar"), maxcount=15, verbose=0) as writer:
        for key, (image, rows) in labelled.items():
            writer.write({"__key__": key, "jpg": image, "label.npy": rows})
    out = tmp_path / "out"
    done = dalidet("replay", tmp_path / "val-{00..02}.tar", "--url", server.grpc_url, "--out", out)

    assert done.status == 0, done.err
    metrics = json.loads((out / "metrics.json").read_text())
    assert_scored_as_pycocotools(metrics, references.coco_truth(labelled), out / "detections.json")
    assert_scored_as_pycocotools(metrics, out / "ground_truth.json", out / "detections.json")
    assert (metrics["samples"], metrics["failed"], metrics["warnings"]) == (40, 0, [])
    assert 0 < metrics["latency_ms"]["p50"] <= metrics["latency_ms"]["p95"] <= metrics["latency_ms"]["p99"]
    assert metrics["images_per_s"] == pytest.approx(40 / metrics["seconds"], rel=0.02)
    is_onnx = cards_in(repository)[""].engine == "onnx"
    steps = ["admit", "decode_npy", "prepare_boxes"] if is_onnx else []
    assert {*steps, "detector"} <= {step["name"] for step in metrics["steps"]}
    assert f"{100 * metrics['ap']:.2f}" in done.out
    assert "mean batch" in done.out
    assert (out / "failures.jsonl").read_text() == ""


def test_failed_samples_are_listed_and_their_objects_count_as_missed(server, labelled, baseline, tmp_path):
    members = members_of(labelled)
    cut, undecodable, absent = [key for key, (_, rows) in labelled.items() if len(rows) > 2][:3]
    members |= {f"{cut}.jpg": jpeg()[:500], f"{undecodable}.jpg": UNDECODABLE}
    del members[f"{absent}.jpg"]
    done = dalidet("replay", write_tar(tmp_path / "a.tar", members), "--url", server.grpc_url, "--out", tmp_path)

    assert done.status == 1
    failures = {one["key"]: one for one in map(json.loads, (tmp_path / "failures.jsonl").open())}
    for key, cause in {cut: "cut short", undecodable: "cannot be decoded", absent: "has no image"}.items():
        assert cause in failures.pop(key)["error"]
        assert f"a.tar: sample {key}" in done.err
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (failures, metrics["samples"], metrics["failed"]) == ({}, 40, 3)
    assert_scored_as_pycocotools(metrics, references.coco_truth(labelled), tmp_path / "detections.json")
    assert metrics["ar100"] < baseline["ar100"]


def test_limit_and_repeat(server, shards, labelled, tmp_path):
    metrics = replay(shards, tmp_path, url=server.grpc_url, limit=17, repeat=3)
    assert (metrics["samples"], metrics["answered"]) == (17, 51)
    first = dict(list(labelled.items())[:17])
    assert_scored_as_pycocotools(metrics, references.coco_truth(first), tmp_path / "detections.json")


def test_other_class_numbers_get_a_warning_and_can_be_named(server, labelled, baseline, tmp_path):
    shifted = {key: (image, rows + np.eye(5)[4] * 5) for key, (image, rows) in labelled.items()}
    shard = write_tar(tmp_path / "a.tar", members_of(shifted))
    [warning] = replay(shard, tmp_path / "bare", url=server.grpc_url)["warnings"]
    assert "the model lacks" in warning
    assert "--classes" in warning

    names = [*"abcde", *(name.upper() for name in CLASS_NAMES.values())]
    (tmp_path / "names.txt").write_text("\n".join(names) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    metrics = replay(shard, tmp_path / "named", url=server.grpc_url, classes=tmp_path / "names.txt")
    assert metrics["ap"] == pytest.approx(baseline["ap"], abs=1e-3)
    assert {row["category_id"] for row in json.loads((tmp_path / "named/detections.json").read_text())} <= {
        *range(5, 10)
    }


def test_labels_without_objects_give_no_ap(server, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.jpg": jpeg(), "a.npy": npy([])})
    metrics = replay(shard, tmp_path, url=server.grpc_url)
    assert (metrics["ap"], metrics["warnings"]) == (None, ["the labels hold no objects, so there is no AP"])


def test_a_wrong_address_or_name_is_explained(server, shards, tmp_path):
    with pytest.raises(ServerError, match="start one with: dalidet serve"):
        replay(shards, tmp_path, url=f"127.0.0.1:{free_ports('127.0.0.1', 1)[0]}")
    with pytest.raises(ServerError, match="gRPC port is 8001, not 8000"):
        replay(shards, tmp_path, url=server.http_url)
    with pytest.raises(ServerError, match="serves no model called other; its models are: one without a name"):
        replay(shards, tmp_path, url=server.grpc_url, name="other")
    with pytest.raises(InputError, match="HOST:PORT"):
        replay(shards, tmp_path, url=f"http://{server.grpc_url}")
    assert not list(tmp_path.iterdir())


def test_replay_imports_neither_dali_nor_torch(server, shards, tmp_path):
    program = f"""
import sys
from dalidet.cli.main import main
try: main(["replay", {str(shards)!r}, "--url", {server.grpc_url!r}, "--out", {str(tmp_path)!r}])
except SystemExit as exit: print(exit.code, sorted({{"torch", "nvidia.dali", "transformers"}} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", program).out.endswith("0 []\n")
