"""`predict --labels` writes shapes that pycocotools, Ultralytics and `pack` read back."""

import numpy as np
import yaml
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

from dalidet.builds.inventory import cards_in
from dalidet.client import Detections
from dalidet.client.predicting.labels import write_labels
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.rpc.dispatcher import Pace
from dalidet.tasks.keypoints import COCO_SKELETON, Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, hulls_of, polygons_of
from tests.support.models import yolo_models  # noqa: F401 (keeps Ultralytics offline)
from tests.support.servers import ROOT

HEIGHT, WIDTH = 240, 320
Y, X = np.indices((HEIGHT, WIDTH))
RING_AND_DOT = (np.abs(np.hypot(X - 100, Y - 100) - 50) < 25) | (np.hypot(X - 250, Y - 60) < 30)
MASKS = np.array([RING_AND_DOT, (X + Y < 90), X < 0])
POINTS = np.random.default_rng(0).random((3, 17, 3), np.float32) * np.float32([WIDTH, HEIGHT, 1])
TURNED = np.float32([[100, 100, 120, 30, 0.5], [200, 150, 20, 60, -1.2], [310, 100, 60, 20, 0.3]])
SHAPES = {"masks": Masks.from_pixels(MASKS), "keypoints": Keypoints(POINTS), "oriented": OrientedBoxes(TURNED)}
SEEN = POINTS[..., 2] >= 0.5
LABELLED_POINTS = np.dstack([POINTS[..., :2], np.full((3, 17), 2)]) * SEEN[..., None]


def written(folder, task, label_format):
    skeleton = COCO_SKELETON if task == "keypoints" else None
    card = cards_in(ROOT / "model_repository")[""]
    card = card.model_copy(update={"class_names": {0: "a", 1: "b", 2: "c"}, "task": task, "skeleton": skeleton})
    boxes = hulls_of(TURNED).clip(0, WIDTH) if task == "oriented" else np.float32([[0, 0, WIDTH, HEIGHT]] * 3)
    found = Detections(boxes, np.float32([0.9, 0.8, 0.7]), np.int32([0, 1, 2]), shapes=SHAPES[task])

    def pictures_in(images):
        for name, some in (("full.png", found), ("empty.png", found[:0])):
            Image.new("RGB", (WIDTH, HEIGHT)).save(images / name)
            yield images / name, {"width": WIDTH, "height": HEIGHT, "detections": some.to_dicts()}

    write_labels(label_format, pictures_in, PredictionPlan(card, Pace(1)), folder / "labels")
    return folder / "labels"


def by_ultralytics(folder, task):
    from ultralytics.data import YOLODataset

    settings = yaml.safe_load((folder / "data.yaml").read_text())
    data = YOLODataset(str(folder / "images"), data=settings, task=task, augment=False)
    empty, full = data.labels
    assert not len(empty["cls"])
    return full, settings


def filled(polygon):
    return coco.decode(coco.frPyObjects([np.ravel(polygon).tolist()], HEIGHT, WIDTH))[..., 0] > 0


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


def test_pycocotools_reads_each_task(tmp_path):
    masks, points, turned = (COCO(written(tmp_path / task, task, "coco") / "annotations.json") for task in SHAPES)
    np.testing.assert_array_equal([masks.annToMask(one) for one in masks.anns.values()], MASKS[:2])
    assert [one["area"] for one in masks.anns.values()] == MASKS[:2].sum(axis=(1, 2)).tolist()
    np.testing.assert_allclose(
        [one["keypoints"] for one in points.anns.values()], LABELLED_POINTS.reshape(3, -1), atol=0.01
    )
    assert [one["num_keypoints"] for one in points.anns.values()] == SEEN.sum(axis=1).tolist()
    assert (points.cats[0]["keypoints"][1], [14, 16] in points.cats[0]["skeleton"]) == ("left_eye", True)
    np.testing.assert_allclose([one["obb"] for one in turned.anns.values()], TURNED, atol=0.02)
    assert iou(turned.annToMask(turned.anns[1]) > 0, filled(polygons_of(TURNED)[0])) > 0.99


def test_ultralytics_reads_masks(tmp_path):
    labels, _ = by_ultralytics(written(tmp_path, "masks", "yolo"), "segment")
    for polygon, mask in zip(labels["segments"], MASKS[:2], strict=True):
        assert iou(filled(polygon * [WIDTH, HEIGHT]), mask) > 0.98


def test_ultralytics_reads_keypoints(tmp_path):
    labels, settings = by_ultralytics(written(tmp_path, "keypoints", "yolo"), "pose")
    np.testing.assert_allclose(labels["keypoints"] * [WIDTH, HEIGHT, 1], LABELLED_POINTS, atol=0.01)
    assert settings["flip_idx"] == [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def test_ultralytics_reads_oriented_boxes_even_at_the_edge(tmp_path):
    labels, _ = by_ultralytics(written(tmp_path, "oriented", "yolo"), "obb")
    np.testing.assert_allclose(
        np.multiply(labels["segments"], [WIDTH, HEIGHT]), polygons_of(TURNED).clip(0, WIDTH), atol=0.01
    )
