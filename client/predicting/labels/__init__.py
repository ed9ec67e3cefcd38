"""Predictions as a COCO or YOLO data set, which says that a model labelled it."""

import functools
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from dalidet.admit.formats.kinds import kind_of
from dalidet.admit.images import read_rgb
from dalidet.client.predicting.items import Item
from dalidet.client.predicting.labels.shapes import LABEL_SHAPES
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.data.documents.document import as_png
from dalidet.data.large_images import at_any_size
from dalidet.data.media import Kind
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.store import is_url
from dalidet.errors import InputError

_FRAME_QUALITY = 95
_EXTENSIONS = {"JPEG": "jpg", "JPEG2000": "jp2", "SUN": "ras"}  # the others are their own

Pictures = Iterator[tuple[Path, dict[str, Any]]]  # each in `images`, with its line


def write_labels(
    label_format: str, pictures_in: Callable[[Path], Pictures], plan: PredictionPlan, folder: Path
) -> None:
    """`pictures_in` fills the folder that it is given."""
    (folder / "images").mkdir(parents=True)
    FORMATS[label_format](pictures_in(folder / "images"), plan, folder)


def place_image(item: Item, line: dict[str, Any], max_bytes: int, folder: Path) -> Path:
    """A local image is linked into `folder`; any other is copied there, a frame as a JPEG and a page as a PNG.

    Raises `InputError` if it cannot be read, or is not what `line` was made of.
    """
    entry = item.entry
    if entry.kind == Kind.IMAGE and not is_url(entry.location) and is_image(entry.location):
        path = folder / f"{item.stem}.{extension(entry.location)}"
        path.symlink_to(entry.location)
        return path
    data = item.read(max_bytes)
    checksum = item.checksum_of(data)
    if line.get("checksum", checksum) != checksum:
        raise InputError("it has changed since it was sent")
    if item.frame is not None:
        read_rgb(data).save(file := io.BytesIO(), "JPEG", quality=_FRAME_QUALITY)
        data = file.getvalue()
    elif item.in_document:
        data = as_png(at_any_size(functools.partial(read_rgb, data)))
    path = folder / f"{item.stem}.{_EXTENSIONS.get(kind := kind_of(data), kind.lower())}"
    path.write_bytes(data)
    return path


def _provenance(plan: PredictionPlan) -> dict[str, Any]:
    description = f"Model-labelled by dalidet predict: the detections that score at least {plan.thresholds}"
    card = plan.card
    return {
        "description": description,
        "model_labelled": True,
        "model": card.model,
        "weights_sha256": card.weights_sha256,
    }


def _write_coco(pictures: Pictures, plan: PredictionPlan, folder: Path) -> None:
    shapes = LABEL_SHAPES[plan.card.task](plan.card)
    categories = [{"id": number, "name": name, **shapes.category()} for number, name in plan.card.class_names.items()]
    with (folder / "annotations.json").open("w") as file, tempfile.TemporaryFile("w+", dir=folder) as annotations:
        file.write(f'{{"info": {json.dumps(_provenance(plan))},\n"categories": {json.dumps(categories)},\n"images": [')
        count = 0
        for image_id, (path, line) in enumerate(pictures, 1):
            image = {"id": image_id, "file_name": f"images/{path.name}"}
            image |= {
                name: line[name] for name in ("width", "height", "source", "frame", "page", "dpi") if name in line
            }
            file.write(("," if image_id > 1 else "") + "\n" + json.dumps(image))
            for found in _labels_in(line, plan):
                count += 1
                x1, y1, x2, y2 = found["box_xyxy"]
                width, height = round(x2 - x1, 2), round(y2 - y1, 2)
                box = {"bbox": [x1, y1, width, height], "area": round(width * height, 2), "iscrowd": 0}
                box |= shapes.annotation(found)
                ids = {"id": count, "image_id": image_id, "category_id": found["class_id"]}
                annotations.write(("," if count > 1 else "") + "\n" + json.dumps(ids | box | {"score": found["score"]}))
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")


def _write_yolo(pictures: Pictures, plan: PredictionPlan, folder: Path) -> None:
    (folder / "labels").mkdir()
    shapes = LABEL_SHAPES[plan.card.task](plan.card)
    for path, line in pictures:
        rows, size_xy = [], (line["width"], line["height"])
        for found in _labels_in(line, plan):
            rows.append(f"{found['class_id']} {' '.join(f'{value:.6f}' for value in shapes.row(found, size_xy))}\n")
        (folder / "labels" / f"{path.stem}.txt").write_text("".join(dict.fromkeys(rows)))
    known = plan.card.class_names
    names = {number: known.get(number, f"class_{number}") for number in range(max(known, default=0) + 1)}  # no gaps
    settings = {"info": _provenance(plan), "train": "images", "val": "images", "names": names, **shapes.settings()}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


def _labels_in(line: dict[str, Any], plan: PredictionPlan) -> Iterator[dict[str, Any]]:
    """A box or a mask without an area, or of a class without a name, is no label."""
    shapes = LABEL_SHAPES[plan.card.task](plan.card)
    for found in line["detections"]:
        x1, y1, x2, y2 = found["box_xyxy"]
        if x2 > x1 and y2 > y1 and found["class_id"] in plan.card.class_names and shapes.has_area(found):
            yield found


FORMATS: dict[str, Callable[[Pictures, PredictionPlan, Path], None]] = {"coco": _write_coco, "yolo": _write_yolo}
