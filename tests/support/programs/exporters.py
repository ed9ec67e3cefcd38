"""Exports one data set with the real tools: `python exporters.py FOLDER TOOL`, in an environment that has them.

FOLDER holds `truth.json` and `pictures/`. Each export goes to `FOLDER/exports/NAME`.
"""

import json
import os
import shutil
import sys
from pathlib import Path


def by_datumaro(names, samples, out):
    """The library behind CVAT's exports."""
    import datumaro as dm

    def item(sample, subset):
        boxes = [dm.Bbox(x1, y1, x2 - x1, y2 - y1, label=label) for x1, y1, x2, y2, label in sample["boxes"]]
        media = dm.Image.from_file(sample["path"], size=(sample["height"], sample["width"]))
        return dm.DatasetItem(Path(sample["path"]).stem, subset=subset, media=media, annotations=boxes)

    items = [item(sample, "val") for sample in samples] + [item(samples[0] | {"boxes": [[1, 1, 9, 9, 0]]}, "train")]
    for kind in ("coco_instances", "cvat", "yolo", "yolo_ultralytics"):
        dm.Dataset.from_iterable(items, categories=names).export(str(out / f"datumaro-{kind}"), kind, save_media=True)
    options = {"save_media": True, "label_map": "source"}
    dm.Dataset.from_iterable(items[:-1], categories=names).export(str(out / "datumaro-voc"), "voc", **options)


def by_fiftyone(names, samples, out):
    os.environ |= {"FIFTYONE_DO_NOT_TRACK": "true", "FIFTYONE_DATABASE_DIR": str(out.parent / "database")}
    import fiftyone as fo

    dataset = fo.Dataset()
    for sample in samples:
        width, height = sample["width"], sample["height"]
        boxes = [
            fo.Detection(
                label=names[label], bounding_box=[x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height]
            )
            for x1, y1, x2, y2, label in sample["boxes"]
        ]
        dataset.add_sample(fo.Sample(filepath=sample["path"], truth=fo.Detections(detections=boxes)))
    for kind in (
        "FiftyOneImageDetection",
        "COCODetection",
        "VOCDetection",
        "YOLOv4",
        "YOLOv5",
        "CVATImage",
        "FiftyOne",
    ):
        options = {} if kind == "FiftyOne" else {"label_field": "truth"}
        dataset.export(str(out / f"fiftyone-{kind}"), getattr(fo.types, f"{kind}Dataset"), **options)


def by_label_studio(names, samples, out):
    from label_studio_sdk.converter import Converter

    labels = "".join(f'<Label value="{name}"/>' for name in names)
    view = f'<View><Image name="image" value="$image"/><RectangleLabels name="label" toName="image">{labels}'
    uploads, tasks = out.parent / "upload", []
    (uploads / "4").mkdir(parents=True)
    for number, sample in enumerate(samples, 1):
        name, width, height = Path(shutil.copy(sample["path"], uploads / "4")).name, sample["width"], sample["height"]
        shared = {"from_name": "label", "to_name": "image", "type": "rectanglelabels", "image_rotation": 0}
        results = [
            shared
            | {"id": f"r{index}", "original_width": width, "original_height": height}
            | {
                "value": {
                    "x": 100 * x1 / width,
                    "y": 100 * y1 / height,
                    "rotation": 0,
                    "rectanglelabels": [names[label]],
                }
                | {"width": 100 * (x2 - x1) / width, "height": 100 * (y2 - y1) / height}
            }
            for index, (x1, y1, x2, y2, label) in enumerate(sample["boxes"])
        ]
        annotation = {"id": number, "result": results, "completed_by": 1, "was_cancelled": False}
        tasks.append({"id": number, "data": {"image": f"/data/upload/4/{name}"}, "annotations": [annotation]})
    (file := out.parent / "tasks.json").write_text(json.dumps(tasks))
    for kind in ("JSON", "JSON_MIN", "COCO", "YOLO", "VOC"):
        converter = Converter(
            f"{view}</RectangleLabels></View>", None, upload_dir=str(uploads), download_resources=False
        )
        converter.convert(str(file), str(folder := out / f"label-studio-{kind}"), kind, is_dir=False)
        shutil.copytree(uploads / "4", folder / "images", dirs_exist_ok=True)  # its server would add them


def by_datasets(names, samples, out):
    import datasets as hf

    objects = [
        {"bbox": [box[:4] for box in sample["boxes"]], "category": [box[4] for box in sample["boxes"]]}
        for sample in samples
    ]
    fields = {"bbox": hf.List(hf.List(hf.Value("float32"))), "category": hf.List(hf.ClassLabel(names=names))}
    images = [{"bytes": Path(one["path"]).read_bytes(), "path": Path(one["path"]).name} for one in samples]
    features = hf.Features({"image": hf.Image(), "objects": fields})
    dataset = hf.Dataset.from_dict({"image": images, "objects": objects}, features)
    for index in range(2):
        dataset.shard(2, index).to_parquet(out / f"datasets-parquet/data/validation-0000{index}-of-00002.parquet")
    dataset.select([0]).to_parquet(out / "datasets-parquet/data/train-00000-of-00001.parquet")


if __name__ == "__main__":
    home = Path(sys.argv[1])
    globals()[f"by_{sys.argv[2]}"](**json.loads((home / "truth.json").read_text()), out=home / "exports")
