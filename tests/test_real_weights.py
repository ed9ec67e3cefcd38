"""facebook/detr-resnet-50 on the first 16 COCO images, from `pack` to pycocotools."""

import json

import pytest
import references
from servers import started

from dalidet.client import pack, replay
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


def test_the_default_build_scores_as_the_checkpoint_does(data, coco, detr, tmp_path):
    metrics = replay(coco, tmp_path, url=detr, limit=16)
    truth = data / "coco/instances.json"
    first = sorted(image["id"] for image in json.loads(truth.read_text())["images"])[:16]
    served = references.coco_stats(truth, tmp_path / "detections.json", first)[0]
    checkpoint = references.coco_stats(truth, data / "coco/detr-resnet-50.json", first)[0]
    assert (metrics["samples"], metrics["failed"]) == (16, 0)
    assert metrics["ap"] == pytest.approx(served, abs=5e-4)
    assert served == pytest.approx(checkpoint, abs=0.03)  # sound canvases differ by up to 3 points on 16 images
