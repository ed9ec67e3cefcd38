"""Simulated labels and answers with masks, keypoints or oriented boxes, which go through `pack` and a replay's plan."""

import contextlib
import dataclasses
import io
import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dalidet.client import Detections, pack
from dalidet.client.replaying.plan import ReplayPlan, SampleTicket
from dalidet.client.rpc.dispatcher import Pace
from dalidet.client.runs.records import Record
from dalidet.data.shards.shard import Shard
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, polygons_of
from tests.support.simulated import run_of

NAMES = {0: "a", 1: "b", 2: "c"}
SIZES_HW = [(200, 320), (260, 180)]


def _shapes(obb, points):
    """One object in the forms of all the tasks."""
    corners = polygons_of(np.array([obb]))[0].round(2)
    low, high = corners.min(axis=0), corners.max(axis=0)
    along = np.linspace(corners[0], corners[2], points).round(2)
    return {
        "bbox": [*low.tolist(), *(high - low).round(2).tolist()],
        "obb": list(obb),
        "segmentation": [corners[:3].ravel().tolist()],
        "keypoints": np.column_stack([along, np.full(points, 2)]).ravel().tolist(),
        "area": obb[2] * obb[3] / 2,
    }


def labelled_set(folder, images=24, points=17, **category):
    """A COCO file's content, with empty images, crowds in run lengths, and objects with few or no keypoints."""
    random, entries, annotations = np.random.default_rng(0), [], []
    for image in range(images):
        height, width = SIZES_HW[image % 2]
        Image.new("RGB", (width, height)).save(folder / f"{image}.png")
        entries.append({"id": image, "file_name": f"{image}.png", "height": height, "width": width})
        for _ in range(image % 7):
            obb = random.uniform((50, 50, 15, 15, -1.5), (width - 50, height - 50, 160, 140, 1.5)).round(3).tolist()
            one = _shapes(obb, points)
            seen = (random.random(points) < 0.7) & (random.random() < 0.85)
            one["keypoints"] = (np.reshape(one["keypoints"], (-1, 3)) * seen[:, None]).ravel().tolist()
            if crowd := int(random.random() < 0.1):
                runs = coco_mask.frPyObjects(one["segmentation"], height, width)[0]
                one["segmentation"] = runs | {"counts": runs["counts"].decode()}
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": int(random.integers(3))}
            annotations.append(one | ids | {"iscrowd": crowd, "num_keypoints": int(seen.sum())})
    categories = [{"id": number, "name": name, **category} for number, name in NAMES.items()]
    document = {"info": {}, "images": entries, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    pack(folder / "labels.json", folder / "shards")
    return document


def answers_to(document, task, points=17, astray=0.0):
    """For each image, 0 to 3 guesses at each object. `astray` moves the shapes, but not the boxes, by a share."""
    random, answers = np.random.default_rng(1), []
    for image in document["images"]:
        size_hw = image["height"], image["width"]
        objects = [one for one in document["annotations"] if one["image_id"] == image["id"]]
        objects = [one for one in objects for _ in range(random.integers(4))]
        obbs = np.reshape([one["obb"] for one in objects], (-1, 5))
        obbs = obbs + random.normal(0, 1, obbs.shape) * np.hstack(
            [0.04 * obbs[:, [2, 3, 2, 3]], obbs[:, :1] * 0 + 0.05]
        )
        boxes = np.reshape([_shapes(one, points)["bbox"] for one in obbs], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
        obbs[:, :2] += astray * obbs[:, 2:4]
        moved = [_shapes(one, points) for one in obbs]
        runs = [coco_mask.frPyObjects(one["segmentation"], *size_hw)[0] for one in moved]
        shapes = {
            "masks": Masks.from_run_lengths(runs, size_hw),
            "keypoints": Keypoints(np.float32([one["keypoints"] for one in moved]).reshape(-1, points, 3)),
            "oriented": OrientedBoxes(obbs.astype(np.float32)),
        }
        classes = np.int32([(one["category_id"] + (random.random() < 0.1)) % 3 for one in objects])
        found = Detections(np.float32(boxes), np.float32(np.sort(random.random(len(objects)))[::-1]), classes)
        answers.append(dataclasses.replace(found, shapes=shapes[task]) if task in shapes else found)
    return answers


def run_on(shards, answers, task):
    """The run of a server that gives these answers."""
    run, records = run_of([], NAMES, NAMES, task=task), []
    plan = ReplayPlan(run.card, Pace(1))
    with Shard(str(shards / "shard-000000.tar")) as shard:
        for position, found in enumerate(answers):
            job = plan.read(SampleTicket((0, position), shard[position], is_labelled=True))
            assert not job.problem
            targets = np.load(io.BytesIO(job.files["LABELS"]))
            records.append(Record(job.place, job.key, job.checksum, job.notes, targets, found))
    return run_of(records, NAMES, NAMES, task=task)


def by_pycocotools(truth, detections, kind, sigmas=None, overlap=None):
    """The evaluator, when it has run. `overlap` takes results and labels, and stands in for the IoU of boxes."""

    class Evaluator(COCOeval):
        def computeIoU(self, image, category):
            labels, found = (
                self._gts[image, category],
                sorted(self._dts[image, category], key=lambda one: -one["score"]),
            )
            if not (overlap and labels and found):
                return super().computeIoU(image, category)
            return overlap(found, labels)

    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = json.loads(json.dumps(truth) if isinstance(truth, dict) else truth.read_text())
        labels.createIndex()
        evaluator = Evaluator(labels, labels.loadRes(json.loads(detections.read_text())), kind)
        if sigmas:
            evaluator.params.kpt_oks_sigmas = np.array(sigmas)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator
