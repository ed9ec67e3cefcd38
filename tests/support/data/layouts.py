"""One random data set, and the layouts in which tools export it. test_exporters.py runs the tools themselves."""

import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.data.datasets.test_pack import unpacked
from tests.support.samples import jpeg, png

NAMES = ["traffic light", "no", "café ☕", "zebra", "007"]


def random_set(folder, seed, count=5):
    """The first image has no objects. Corners are whole pixels, which every layout can hold."""
    random, samples = np.random.default_rng(seed), []
    for index in range(count):
        height, width = random.integers(40, 200, 2).tolist()
        name = [f"{index:06d}.jpg", f"a photo.v{index}.jpg", f"straße {index}.png"][random.integers(3)]
        write(folder / name, (png if name.endswith("png") else jpeg)(height, width, index))
        boxes = []
        for _ in range(random.integers(1, 6) if index else 0):
            (x1, x2), (y1, y2) = (sorted(random.choice(range(1, side), 2, False).tolist()) for side in (width, height))
            boxes.append([x1, y1, x2, y2, int(random.integers(len(NAMES)))])
        samples.append({"path": str(folder / name), "height": height, "width": width, "boxes": boxes})
    return samples


def assert_packed_as(shards, samples, pixels=0.01):
    found = unpacked(shards)
    assert sorted(found) == sorted(map(named, samples))
    for sample in samples:
        boxes, classes, _ = found[named(sample)]
        assert classes == [NAMES[label] for *_, label in sample["boxes"]]
        np.testing.assert_allclose(boxes, np.reshape(sample["boxes"], (-1, 5))[:, :4], rtol=0, atol=pixels)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content, ensure_ascii=False) if isinstance(content, dict | list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def copy_images(samples, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(sample["path"], folder)) for sample in samples]


def decoys(samples):
    """Another split, whose files have the same names."""
    return [sample | {"boxes": [[1, 1, 9, 9, 0]]} for sample in samples]


def named(sample):
    return Path(sample["path"]).name


def fractions(sample):
    """x, y, width and height, and the class."""
    scale = [sample["width"], sample["height"]] * 2
    return [(np.divide([x1, y1, x2 - x1, y2 - y1], scale).tolist(), label) for x1, y1, x2, y2, label in sample["boxes"]]


def coco(samples, prefix="", key="file_name"):
    images = [
        {"id": index, key: prefix + named(one), "height": one["height"], "width": one["width"]}
        for index, one in enumerate(samples)
    ]
    annotations = [
        {"image_id": index, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, one in enumerate(samples)
        for x1, y1, x2, y2, label in one["boxes"]
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def yolo_files(samples, images, labels, polygons=False):
    for sample, image in zip(samples, copy_images(samples, images), strict=True):
        rows = [
            [label, x, y, x + w, y, x + w / 2, y + h] if polygons else [label, x + w / 2, y + h / 2, w, h]
            for (x, y, w, h), label in fractions(sample)
        ]
        write(labels / f"{image.stem}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


def voc_files(samples, images, labels):
    for sample, image in zip(samples, copy_images(samples, images), strict=True):
        edges = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        objects = "".join(
            f"<object><name>{escape(NAMES[label])}</name>{edges.format(x1 + 1, y1 + 1, x2, y2)}</object>"
            for x1, y1, x2, y2, label in sample["boxes"]
        )
        write(labels / f"{image.stem}.xml", f"<annotation><filename>{image.name}</filename>{objects}</annotation>")


def data_yaml(root, **splits):
    return write(root / "data.yaml", yaml.safe_dump(splits | {"names": NAMES}, allow_unicode=True))


def coco_2017(root, samples):
    for split, some in (("val2017", samples), ("train2017", decoys(samples))):
        write(root / f"annotations/instances_{split}.json", coco(some))
        write(root / f"annotations/captions_{split}.json", {"images": [], "annotations": []})
        copy_images(some, root / split)


def lvis(root, samples):
    write(root / "lvis_v1_val.json", coco(samples, "http://images.example/val2017/", "coco_url"))
    copy_images(samples, root / "val2017"), copy_images(samples, root / "train2017")


def roboflow_coco(root, samples):
    for split, some in (("valid", samples), ("train", decoys(samples))):
        write(root / split / "_annotations.coco.json", coco(some))
        copy_images(some, root / split)


def roboflow_voc(root, samples):
    for split, some in (("valid", samples), ("train", decoys(samples))):
        voc_files(some, root / split, root / split)


def roboflow_yolo(root, samples):
    for split, some in (("valid", samples), ("train", decoys(samples))):
        yolo_files(some, root / split / "images", root / split / "labels", polygons=True)
    data_yaml(root, train="../train/images", val="../valid/images")


def roboflow_darknet(root, samples):
    for split, some in (("valid", samples), ("train", decoys(samples))):
        yolo_files(some, root / split, root / split)
        write(root / split / "_darknet.labels", "\n".join(NAMES))


def voc_devkit(root, samples):
    root /= "VOCdevkit/VOC2012"
    voc_files(samples[:2], root / "JPEGImages", root / "Annotations")
    voc_files(samples[2:], root / "JPEGImages/day 2", root / "Annotations/day 2")


def yolo_behind_links(root, samples):
    yolo_files(samples[:2], root / "images/val", root / "labels/val")
    yolo_files(samples[2:], root.with_name("disk"), root / "labels/val/more")
    (root / "images/val/more").symlink_to(root.with_name("disk"))
    (root / "images/val/again").symlink_to(root / "images/val")
    data_yaml(root, path="C:\\sets\\mine", validation="images\\val")


def cvat_coco(root, samples):
    for split, some in (("Validation", samples), ("Train", decoys(samples))):
        write(root / f"annotations/instances_{split}.json", coco(some))
        copy_images(some, root / "images" / split)


def cvat_ultralytics(root, samples):
    for split, some in (("Validation", samples), ("Train", decoys(samples))):
        yolo_files(some, root / "images" / split, root / "labels" / split)
        write(root / f"{split}.txt", "".join(f"data/images/{split}/{named(one)}\n" for one in some))
    data_yaml(root, path=".", Train="Train.txt", Validation="Validation.txt")


def cvat_darknet(root, samples):
    for split, some in (("valid", samples), ("train", decoys(samples))):
        yolo_files(some, root / f"obj_{split}_data", root / f"obj_{split}_data")
        write(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{named(one)}\n" for one in some))
    write(root / "obj.names", "\n".join(NAMES))
    write(root / "obj.data", "classes = 5\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n")


def cvat_xml(root, samples):
    images = ""
    for subset, some in (("Validation", samples), ("Train", decoys(samples))):
        for number, one in enumerate(some):
            size = f'width="{one["width"]}" height="{one["height"]}"'
            images += f'<image id="{number}" name="{named(one)}" subset="{subset}" {size}><tag label="day"/>'
            for x1, y1, x2, y2, label in one["boxes"]:
                images += f'<box label={quoteattr(NAMES[label])} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
            images += "</image>"
        copy_images(some, root / "images" / subset)
    write(root / "annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")


def label_studio_coco(root, samples):
    write(root / "result.json", coco(samples, "..\\..\\label-studio\\media\\upload\\4\\"))
    copy_images(samples, root / "images")


def label_studio_yolo(root, samples):
    yolo_files(samples, root / "images", root / "labels")
    write(root / "classes.txt", "\n".join(NAMES))
    write(root / "notes.json", {"categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)]})


def label_studio_json(root, samples):
    tasks = []
    for number, one in enumerate(samples):
        values = (
            dict(zip(("x", "y", "width", "height"), np.multiply(box, 100).tolist(), strict=True))
            | {"rectanglelabels": [NAMES[label]]}
            for box, label in fractions(one)
        )
        results = [{"value": value} for value in values] + [{"value": {"choices": ["day"]}}]
        data = {"image": f"/data/upload/4/0badf00d-{named(one)}"}
        tasks.append({"id": number, "data": data, "annotations": [{"was_cancelled": True}, {"result": results}]})
    write(root / "project-4-at-noon.json", tasks)
    copy_images(samples, root / "photos")


def fiftyone_detections(root, samples):
    labels = {
        Path(one["path"]).stem: [{"label": NAMES[label], "bounding_box": box} for box, label in fractions(one)]
        for one in samples
    }
    write(root / "validation/labels.json", {"classes": None, "labels": labels})
    copy_images(samples, root / "validation/data")


def hugging_face_parquet(root, samples):
    rows = [
        {
            "image": {"bytes": Path(one["path"]).read_bytes(), "path": named(one)},
            "objects": {"bbox": [box[:4] for box in one["boxes"]], "category": [box[4] for box in one["boxes"]]},
        }
        for one in samples
    ]
    features = {"info": {"features": {"objects": {"category": {"feature": {"names": NAMES, "_type": "ClassLabel"}}}}}}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
    (root / "data").mkdir(parents=True)
    for name, share in (("validation-00000-of-00002", table[:3]), ("validation-00001-of-00002", table[3:])):
        pq.write_table(share, root / f"data/{name}.parquet", row_group_size=2)
    pq.write_table(table, root / "data/train-00000-of-00001.parquet")
    return {"box_format": "xyxy"}


def hugging_face_folder(root, samples):
    for split, some in (("validation", samples), ("train", decoys(samples))):
        rows = (
            {
                "file_name": named(one),
                "objects": [{"bbox": box, "label": NAMES[label]} for box, label in fractions(one)],
            }
            for one in some
        )
        write(root / split / "metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        copy_images(some, root / split)
    return {"box_format": "xywh_normalised"}


LAYOUTS = [coco_2017, lvis, roboflow_coco, roboflow_voc, roboflow_yolo, roboflow_darknet, voc_devkit]
LAYOUTS += [yolo_behind_links, cvat_coco, cvat_ultralytics, cvat_darknet, cvat_xml, label_studio_coco]
LAYOUTS += [label_studio_yolo, label_studio_json, fiftyone_detections, hugging_face_parquet, hugging_face_folder]
