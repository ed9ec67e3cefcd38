"""Trained detectors on COCO images, from `pack` to pycocotools."""

import ast
import itertools
import json
import re

import numpy as np
import onnx
import pytest
from pycocotools import mask
from scipy.optimize import linear_sum_assignment

from dalidet.client import pack, replay, verify
from dalidet.pipelines import Recipe, build_repository
from tests.support import references
from tests.support.servers import dalidet, started


@pytest.fixture(scope="module")
def coco(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    pack(data / "coco/instances.json", folder)
    return folder


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    repository = build_repository(Recipe(), tmp_path_factory.mktemp("detr") / "repository")
    with started(repository, only=["detect", "evaluate", "preprocess"]) as server:
        yield server.grpc_url


def ap_of_first_16(data, detections="coco/detr-resnet-50.json"):
    truth = data / "coco/instances.json"
    first = sorted(image["id"] for image in json.loads(truth.read_text())["images"])[:16]
    return references.coco_stats(truth, data / detections, first)[0]


@pytest.fixture(scope="module")
def replayed(coco, detr, tmp_path_factory):
    out = tmp_path_factory.mktemp("replayed")
    return replay(coco, out, url=detr, limit=16), out / "detections.json"


def share_matched(first, second):
    """Of each side's detections that score 0.5, those paired with one of the other's that scores 0.25."""
    images, matched, total = {one["image_id"] for one in first}, 0, 0
    for image, (ours, theirs) in itertools.product(images, [(first, second), (second, first)]):
        ours, theirs = (
            [one for one in side if one["image_id"] == image and one["score"] >= least]
            for side, least in ((ours, 0.5), (theirs, 0.25))
        )
        fit = [
            [
                a["category_id"] == b["category_id"] and mask.iou([a["bbox"]], [b["bbox"]], [0])[0, 0] >= 0.5
                for b in theirs
            ]
            for a in ours
        ]
        fit = np.reshape(fit, (len(ours), len(theirs)))
        matched, total = matched + fit[linear_sum_assignment(fit, maximize=True)].sum(), total + len(ours)
    return matched / total


@pytest.mark.slow
def test_the_default_build_scores_as_the_checkpoint_does(data, replayed):
    metrics, detections = replayed
    assert (metrics["samples"], metrics["failed"]) == (16, 0)
    assert metrics["ap"] == pytest.approx(ap_of_first_16(data, detections), abs=5e-4)
    assert metrics["ap"] == pytest.approx(
        ap_of_first_16(data), abs=0.01
    )  # as fp16 and the GPU's decoder differ on 16 images


@pytest.mark.slow
def test_the_default_build_passes_verify(data, coco, detr, replayed, tmp_path):
    verdict = verify(coco, tmp_path, url=detr, limit=16)
    assert (verdict["passed"], verdict["findings"], verdict["agreement"]["passed"]) == (True, [], True)
    assert verdict["ap"]["reference"] == pytest.approx(ap_of_first_16(data), abs=1e-3)
    sides = [json.loads(path.read_text()) for path in (replayed[1], data / "coco/detr-resnet-50.json")]
    # verify pairs greedily, which finds a few pairs fewer than the best assignment.
    assert verdict["agreement"]["share"] == pytest.approx(share_matched(*sides), abs=0.02)


@pytest.fixture(scope="module")
def yolos(data, tmp_path_factory):
    repository, v8 = tmp_path_factory.mktemp("yolos") / "repository", data / "models/yolov8n.onnx"
    names = ast.literal_eval({one.key: one.value for one in onnx.load(v8).metadata_props}["names"])
    yolox = str(data / "models/yolox_nano.onnx")
    recipes = {
        "yolox": {"model": yolox, "onnx": {"names": names}},
        "val": {"model": str(v8), "onnx": {"val": True}},
        "misread": {"model": yolox, "onnx": {"names": names, "head": "yolo"}},
    }
    for name, options in recipes.items():
        build_repository(Recipe(name=name, **options), repository)
    with started(repository, only=[*(f"{name}_evaluate" for name in recipes), "misread_preprocess"]) as server:
        yield server.grpc_url


@pytest.fixture(scope="module")
def yolo_replays(coco, yolos, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("yolox", "val")}
    assert [replay(coco, out, url=yolos, name=name)["failed"] for name, out in folders.items()] == [0, 0]
    return folders


@pytest.mark.slow
@pytest.mark.parametrize(("name", "own_ap", "tolerance"), [("yolox", 0.2733, 0.003), ("val", 0.3912, 0.001)])
def test_a_yolo_scores_as_its_own_tools_score_it(data, yolo_replays, name, own_ap, tolerance):
    ap = references.coco_stats(data / "coco/instances.json", yolo_replays[name] / "detections.json")[0]
    assert ap == pytest.approx(own_ap, abs=tolerance)


@pytest.mark.slow
def test_verify_fails_a_yolox_that_is_read_as_yolov5(coco, yolos, tmp_path):
    verdict = verify(coco, tmp_path, url=yolos, name="misread", limit=16)
    assert (verdict["passed"], verdict["stage"]) == (False, "box_mapping")
    assert verdict["ap"]["served"] == verdict["ap"]["reference"] == 0


@pytest.mark.slow
def test_two_yolos_compare_as_pycocotools_scores_them(data, yolo_replays, tmp_path):
    done = dalidet("compare", yolo_replays["val"], yolo_replays["yolox"], "--out", tmp_path)
    result = json.loads((tmp_path / "compare.json").read_text())
    for side, name in (("ap_base", "val"), ("ap_new", "yolox")):
        expected = references.coco_stats(data / "coco/instances.json", yolo_replays[name] / "detections.json")[0]
        assert result[side] == pytest.approx(expected, abs=5e-4)
    assert (done.status, bool(re.search(r"AP fell by \S+ points in person", done.out))) == (1, True)
    assert result["warnings"] == []  # though both keep 300 boxes, and many answers are full
