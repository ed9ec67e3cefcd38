"""Label Studio's own JSON and JSON-MIN, whose boxes are in percent of the image."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat

from dalidet.data.datasets.dataset import (
    NO_LABELS,
    NO_PICTURE,
    ODD_BOX,
    ODD_LABELS,
    Box,
    Dataset,
    corners,
    enclosing,
    image_ids,
    numbered,
    rotated,
)
from dalidet.data.datasets.finder import as_path
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource
from dalidet.data.shards.keys import is_image
from dalidet.errors import validating

Region = dict[str, Any]


class _Result(BaseModel, extra="allow"):
    id: str | int | None = None
    value: Region = {}


class _TaskAnnotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(BaseModel):
    id: int | str | None = None
    data: dict[str, Any]
    annotations: list[_TaskAnnotation] = []


class _Shape(BaseModel):
    x: FiniteFloat = 0
    y: FiniteFloat = 0
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    rotation: FiniteFloat = 0  # about the corner at x, y
    points: list[tuple[float, float]] | None = None
    original_width: FiniteFloat | None = None
    original_height: FiniteFloat | None = None


def read_label_studio(source: PackSource) -> Dataset:
    """Predictions are not labels, and are not read."""
    with validating(f"{source.path} is not an export of Label Studio"):
        tasks = _tasks(source.document)
    every = [region for task in tasks for one in task.annotations for region in _regions(one)]
    numbers = numbered(name for region in every for name in _labels(region))
    dataset, names = Dataset(dict(enumerate(numbers))), [_pictures_of(task) for task in tasks]
    found = _files(source, [name for some in names for name in some])
    for task, some, number in zip(tasks, names, image_ids([str(task.id) for task in tasks]), strict=True):
        where, done = f"{source.path}, task {task.id}", [one for one in task.annotations if not one.was_cancelled]
        done = [one for one in done if one.ground_truth] or done
        regions = _regions(done[0]) if done else []
        if not done:
            dataset.leave_out(NO_LABELS, f"{where} has no annotation", images=1)
        elif len(done) > 1 or len(some) != 1:
            cause = "annotations; mark one as ground truth" if len(done) > 1 else "pictures"
            count = len(done) if len(done) > 1 else len(some)
            dataset.leave_out(ODD_LABELS, f"{where} has {count} {cause}", images=1, boxes=len(regions))
        elif isinstance(place := found[some[0]], str):
            dataset.leave_out(NO_PICTURE, f"{where}: {place}", images=1, boxes=len(regions))
        else:
            boxes = []
            for region in regions:
                with dataset.leaving_out(ODD_BOX, where, boxes=1):
                    if len(labels := _labels(region)) != 1:
                        raise ValueError(f"a region has {len(labels)} labels")
                    boxes.append(_box(_Shape.model_validate(region), numbers[labels[0]]))
            dataset.add(place, number, boxes, normalised=True)
    return dataset


def _tasks(entries: list[Any]) -> list[_Task]:
    """JSON-MIN has a flat entry for each annotation."""
    if "data" in entries[0]:
        return [_Task.model_validate(entry) for entry in entries]
    tasks: dict[str, _Task] = {}
    for index, entry in enumerate(entries):
        task = _Task.model_validate({"data": entry, "id": entry.get("id") if isinstance(entry, dict) else None})
        task = tasks.setdefault(str(task.id or f"at {index}"), task)
        lists = (value for value in entry.values() if isinstance(value, list))
        if regions := [_Result(value=one) for some in lists for one in some if isinstance(one, dict)]:
            task.annotations.append(_TaskAnnotation(result=regions))
        elif entry.get("annotation_id"):
            task.annotations.append(_TaskAnnotation())
    return list(tasks.values())


def _regions(annotation: _TaskAnnotation) -> list[Region]:
    """Results with one id describe one region. Those without a place, such as a choice, are about the whole image."""
    regions: dict[object, Region] = defaultdict(dict)
    for index, result in enumerate(annotation.result):
        regions[result.id or (index,)] |= (result.model_extra or {}) | result.value
    return [region for region in regions.values() if {"x", "points", "rle", "vertices"} & region.keys()]


def _labels(region: Region) -> list[str]:
    return [str(name) for key, names in region.items() if key.endswith("labels") and names for name in names]


def _pictures_of(task: _Task) -> list[str]:
    texts = [value for value in task.data.values() if isinstance(value, str)]
    names = [text for text in texts if is_image(as_path(text).name)]
    return [task.data["image"]] if task.data.get("image") in names else names


def _files(source: PackSource, names: list[str]) -> dict[str, Path | str]:
    """An upload's name gets eight digits in front, which the user's own copy lacks."""
    finder = source.finder()
    found = finder.find(names)
    plain = {name: re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)", "", name) for name in names if isinstance(found[name], str)}
    again, uses = finder.find(plain.values()), Counter(plain.values())
    return found | {name: again[short] for name, short in plain.items() if uses[short] == 1}


def _box(shape: _Shape, category: int) -> Box:
    if shape.points:
        polygon = [value / 100 for point in shape.points for value in point]
        return Box(enclosing(polygon), category, mask=[polygon])
    if shape.height is None or shape.width is None:
        raise ValueError("a region is neither a rectangle nor a polygon")
    if shape.rotation and not (shape.original_width and shape.original_height):
        raise ValueError("a turned rectangle lacks original_width and original_height")
    across, down = (shape.original_width or 1) / 100, (shape.original_height or 1) / 100
    box = corners([shape.x * across, shape.y * down, shape.width * across, shape.height * down], "xywh")
    turned = rotated(box, shape.rotation, complex(*box[:2]))
    fractions = [value / (across, down)[index % 2] / 100 for index, value in enumerate(turned or box)]
    return Box(enclosing(fractions), category, turned=turned and fractions)


def _is_label_studio(source: PackSource) -> bool:
    first = source.document[0] if isinstance(source.document, list) and source.document else None
    return isinstance(first, dict) and bool({"data", "annotation_id"} & first.keys())


FORMAT = Format("Label Studio JSON", read_label_studio, _is_label_studio)
