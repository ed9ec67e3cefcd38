"""Models of each task through `pack` and a live `replay`, on labels that are Ultralytics' own answers."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from dalidet.builds.inventory import cards_in
from dalidet.client import merge, pack, replay
from tests.support.models.task_models import OWN_NAMES, build_tasks, predicted, red_cells
from tests.support.servers import SPARING, started

pytestmark = pytest.mark.slow

KEYS = {"masks": "ap_mask", "keypoints": "ap_keypoints", "oriented": "ap_oriented"}
PICTURES = [(96, 160, 0.05, 1), (320, 192, 0.05, 6), (160, 1600, 0.3, 1), (128, 160, 0, 1)]  # the last is EXIF's turn


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    repository = build_tasks(folder, engine="onnx", device=SPARING)
    with started(repository, only=[f"{task}_evaluate" for task in OWN_NAMES]) as server:
        yield server, folder


def packed_answers(models, task, folder):
    images, annotations = [], []
    for number, (height, width, share, orientation) in enumerate(PICTURES):
        exif, path = Image.Exif(), folder / f"{number}.jpg"
        exif[ExifTags.Base.Orientation] = orientation
        red_cells(height, width, share).save(path, quality=100, subsampling=0, exif=exif)
        with Image.open(path) as image:
            found = predicted(models / f"{task}.onnx", ImageOps.exif_transpose(image))[:20]
        images.append({"id": number, "file_name": path.name})
        for one, row in zip(found, found.to_dicts(), strict=True):
            label = {"image_id": number, "category_id": one.class_id, "bbox": row["box_xyxy"]}
            if task == "masks":
                label["segmentation"] = row["mask"]
            elif task == "keypoints":
                label["keypoints"] = np.insert(one.keypoints[:, :2], 2, 2, axis=1).ravel().tolist()
            else:
                label["obb"] = one.oriented_box.tolist()
            annotations.append(label)
    names = cards_in(models / "repository")[task].class_names
    categories = [{"id": number, "name": name} for number, name in names.items()]
    (folder / "all.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return pack(folder / "all.json", folder / "shards", box_format="xyxy")


@pytest.mark.parametrize("task", OWN_NAMES)
def test_a_replay_scores_the_same_whole_resumed_and_in_parts(served, task, tmp_path):
    def replayed(name, **options):
        return replay(shards, tmp_path / name, url=served[0].grpc_url, name=task, **options)

    def interrupt(done, _):
        if done == 2:
            raise KeyboardInterrupt

    shards = packed_answers(served[1], task, tmp_path)
    whole = replayed("whole", min_ap=0.9, processes=2 if task == "masks" else 1, concurrency=2)
    assert (whole["scored_by"], whole["failed"]) == (task, 0)
    assert whole[KEYS[task]] == whole["gates"][0]["value"] > 0.9

    with pytest.raises(KeyboardInterrupt):
        replayed("resumed", on_progress=interrupt)
    assert replayed("resumed")["task_accuracy"] == whole["task_accuracy"]
    for part in range(2):
        replayed(f"part-{part}", part=f"{part}/2")
    assert merge(tmp_path.glob("part-*"), tmp_path / "merged")["task_accuracy"] == whole["task_accuracy"]
