"""facebook/detr-resnet-50 on the first 16 COCO images, from `pack` to pycocotools."""

import json

import pytest
import references
from servers import started

from dalidet.client import pack, replay, verify
from dalidet.pipelines import Recipe, build_repository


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


def test_the_default_build_scores_as_the_checkpoint_does(data, coco, detr, tmp_path):
    metrics = replay(coco, tmp_path, url=detr, limit=16)
    assert (metrics["samples"], metrics["failed"]) == (16, 0)
    assert metrics["ap"] == pytest.approx(ap_of_first_16(data, tmp_path / "detections.json"), abs=5e-4)
    assert metrics["ap"] == pytest.approx(
        ap_of_first_16(data), abs=0.03
    )  # sound canvases differ this much on 16 images


def test_the_default_build_passes_verify(data, coco, detr, tmp_path):
    verdict = verify(coco, tmp_path, url=detr, limit=16)
    assert (verdict["passed"], verdict["findings"]) == (True, [])
    assert verdict["ap"]["reference"] == pytest.approx(ap_of_first_16(data), abs=1e-3)
    assert verdict["agreement"]["share"] > 0.85
