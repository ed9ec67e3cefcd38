"""The AP of masks, keypoints or oriented boxes on one large mosaic: without tiles, with them, and photo by photo.

    python benchmarks/tiled_shapes.py MODEL LABELS.json [LABELS.json ...]

The labels are COCO's, with hotcoco's `obb` for oriented boxes. A run adds its rows to results/tiled_shapes.json.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import hotcoco
import machine
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dalidet.client import Detections, Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import serve
from dalidet.tasks.masks import Masks

SIZE_HW = (3200, 4800)
KINDS = {"masks": "segm", "keypoints": "keypoints", "oriented": "obb"}

Json = dict[str, Any]


def photos_in(files: list[Path]) -> list[Json]:
    """Those with labels. Each has its `path`, and its `labels` with the names of their classes."""
    photos = []
    for file in files:
        data = json.loads(file.read_text())
        names = {one["id"]: one["name"] for one in data["categories"]}
        for image in data["images"]:
            own = [
                one | {"name": names[one["category_id"]]}
                for one in data["annotations"]
                if one["image_id"] == image["id"]
            ]
            folder = file.parent if "/" in image["file_name"] else file.parent / "images"
            photos += [image | {"path": folder / image["file_name"], "labels": own}] if own else []
    return photos


def laid_out(photos: list[Json], seed: int) -> list[Json]:
    """In rows, in a random order, as many as fit. Each gets its `corner`."""
    placed, left, top, bottom = [], 0, 0, 0
    for photo in np.random.default_rng(seed).permutation(photos):
        if left + photo["width"] > SIZE_HW[1]:
            left, top = 0, bottom
        if top + photo["height"] <= SIZE_HW[0]:
            placed.append(photo | {"corner": (left, top)})
            left, bottom = left + photo["width"], max(bottom, top + photo["height"])
    return placed


def mosaic_of(photos: list[Json]) -> NDArray[np.uint8]:
    canvas = Image.new("RGB", SIZE_HW[::-1], (114, 114, 114))
    for photo in photos:
        canvas.paste(Image.open(photo["path"]).convert("RGB"), photo["corner"])
    return np.asarray(canvas)


def moved_label(label: Json, photo: Json, task: str) -> Json:
    (x, y), size_hw = photo["corner"], (photo["height"], photo["width"])
    moved = {key: label[key] for key in ("area", "iscrowd")} | {"bbox": np.add(label["bbox"], [x, y, 0, 0]).tolist()}
    if task == "oriented":
        return moved | {"obb": np.add(label["obb"], [x, y, 0, 0, 0]).tolist()}
    if task == "keypoints":
        points = np.reshape(label["keypoints"], (-1, 3)) + np.array([x, y, 0])
        return moved | {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
    mask = label["segmentation"]
    mask = hotcoco.mask.merge(hotcoco.mask.frPyObjects(mask, *size_hw)) if isinstance(mask, list) else mask
    [mask] = Masks.from_run_lengths([mask], size_hw).moved((1, 1), (x, y), SIZE_HW).run_lengths()
    return moved | {"segmentation": mask}


def scored(found: Detections, photos: list[Json]) -> dict[str, float]:
    """By hotcoco, with no limit on the number of detections."""
    task, ids = found.shapes.name, {name: number for number, name in found.class_names.items()}
    labels = [
        moved_label(one, photo, task) | {"category_id": ids[one["name"]]} for photo in photos for one in photo["labels"]
    ]
    truth = hotcoco.COCO(
        {
            "images": [{"id": 1, "height": SIZE_HW[0], "width": SIZE_HW[1], "file_name": "mosaic"}],
            "categories": [{"id": number, "name": name} for name, number in ids.items()],
            "annotations": [one | {"id": number, "image_id": 1} for number, one in enumerate(labels, 1)],
        }
    )
    if task == "masks":
        shapes = [{"segmentation": one} for one in found.shapes.to_json()]
    elif task == "keypoints":
        shapes = [{"keypoints": one.ravel().tolist()} for one in found.keypoints]
    else:
        shapes = [{"obb": one.tolist()} for one in found.oriented_boxes]
    rows = zip(shapes, found.class_ids.tolist(), found.scores.tolist(), strict=True)
    results = [shape | {"image_id": 1, "category_id": number, "score": score} for shape, number, score in rows]
    scoring = hotcoco.COCOeval(truth, truth.load_res(results), KINDS[task])
    scoring.params.max_dets = [len(results)]
    scoring.evaluate()
    scoring.accumulate()
    precision = np.ma.masked_less(np.asarray(scoring.eval["precision"])[..., 0, -1], 0)
    return {"ap": round(100 * precision.mean(), 2), "ap50": round(100 * precision[0].mean(), 2)}


def answers(detector: Detector, photos: list[Json]) -> dict[str, Detections]:
    each = zip(photos, detector.detect_many(one["path"] for one in photos), strict=True)
    singly = Detections.concatenate([found.moved(SIZE_HW, shift_xy=photo["corner"]) for photo, found in each])
    mosaic = mosaic_of(photos)
    return {
        "no tiles": detector.detect(mosaic),
        "--tile": detector.detect(mosaic, tile=True),
        "photos sent singly": singly,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("labels", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0, help="of the layout; tune on another than is reported")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    photos, path = laid_out(photos_in(options.labels), options.seed), options.out / "tiled_shapes.json"
    with tempfile.TemporaryDirectory() as scratch:
        repository = build_repository(Recipe(model=str(options.model), device="cpu"), Path(scratch) / "repository")
        with (
            serve(repository, grpc_port=0, http_port=0, metrics_port=0) as server,
            Detector(server.grpc_url) as detector,
        ):
            rows = {name: scored(found, photos) for name, found in answers(detector, photos).items()}
    counts = {"photos": len(photos), "objects": sum(len(one["labels"]) for one in photos)}
    print(counts | rows)
    report = (json.loads(path.read_text()) if path.exists() else {}) | {"machine": machine.describe()}
    report[f"{options.model.stem}, seed {options.seed}"] = counts | rows
    path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
