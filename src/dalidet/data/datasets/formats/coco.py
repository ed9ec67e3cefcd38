"""COCO JSON, also as LVIS, Roboflow, CVAT, Label Studio and FiftyOne write it."""

import math
from collections import Counter
from typing import Annotated, Any

import hotcoco
from pydantic import BaseModel, Field, FiniteFloat

from dalidet.boxes import BoxFormat, layout_of
from dalidet.data.datasets.dataset import ODD_BOX, ODD_LABELS, Box, Corners, Dataset, corners, enclosing, rotated
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource
from dalidet.errors import InputError, validating


class _Image(BaseModel):
    id: int | str
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no file_name
    height: FiniteFloat | None = None
    width: FiniteFloat | None = None
    neg_category_ids: list[int] | None = None
    not_exhaustive_category_ids: list[int] | None = None


class _Attributes(BaseModel):
    rotation: FiniteFloat = 0  # CVAT's


class _Annotation(BaseModel):
    category_id: int
    bbox: list[float] | None = None
    segmentation: Any = None
    keypoints: Any = None
    obb: tuple[FiniteFloat, ...] | None = None  # hotcoco's: centre, width, height and radians
    iscrowd: bool | None = None
    area: FiniteFloat | None = None
    attributes: Annotated[_Attributes | Any, Field(union_mode="left_to_right")] = None


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: Annotated[int, Field(ge=0, le=2**24)]
    name: str
    sigmas: list[Any] | None = None


class _RunLengths(BaseModel):
    size: tuple[int, int]
    counts: str | list[Annotated[int, Field(ge=0, lt=2**32)]]


class _Shapes(BaseModel):
    segmentation: list[list[float]] | _RunLengths | None
    keypoints: list[float] | None


class _CocoFile(BaseModel):
    images: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    categories: list[_Category]


def read_coco(source: PackSource) -> Dataset:
    path, box_format = source.path, source.box_format or "xywh"
    with validating(f"{path} is not a COCO annotation file"):
        file = _CocoFile.model_validate(source.document)
    dataset = Dataset({category.id: category.name for category in file.categories})
    if twice := [one.id for one in file.categories if dataset.categories[one.id] != one.name]:
        raise InputError(f"{path}: the category id {twice[0]} is used more than once")
    if isinstance(info := source.document.get("info"), dict) and info.get("model_labelled"):
        dataset.model_labelled = True
    if sigmas := [one.sigmas for one in file.categories if one.sigmas]:
        dataset.sigmas = max(sigmas, key=len)
        if any(one != dataset.sigmas[: len(one)] for one in sigmas):
            raise InputError(f"{path}: its categories have different sigmas, and one list must serve them all")
    boxes: dict[str, list[Box]] = {_key(image.get("id")): [] for image in file.images}
    for index, entry in enumerate(file.annotations):
        with dataset.leaving_out(ODD_BOX, f"{path}, annotation {entry.get('id', index)}", boxes=1):
            if (key := _key(entry.get("image_id"))) not in boxes:
                raise ValueError(f"it is of image {key}, which is not listed")
            boxes[key].append(_box(_Annotation.model_validate(entry), box_format, dataset))
    images = _images(source, file, boxes, dataset)
    subset = path.stem.rpartition("_")[2]
    usual = ["", f"images/{path.stem.partition('_')[2] or subset}", f"images/{subset}", "images", subset, "data"]
    found = source.finder(usual).find(name for _, name in images)
    for image, name in sorted(images, key=lambda pair: (isinstance(pair[0].id, str), pair[0].id)):
        size = round(image.height or 0), round(image.width or 0)
        own, normalised = boxes[_key(image.id)], layout_of(box_format)[1]
        dataset.add(found[name], image.id, own, size_hw=size, normalised=normalised, federated=_federated(image))
    return dataset


def _images(
    source: PackSource, file: _CocoFile, boxes: dict[str, list[Box]], dataset: Dataset
) -> list[tuple[_Image, str]]:
    """The sound entries, each with the name of its file."""
    images, uses = [], Counter(_key(entry.get("id")) for entry in file.images)
    for entry in file.images:
        key = _key(entry.get("id"))
        lost = boxes.pop(key, []) if uses[key] > 1 else boxes[key]
        with dataset.leaving_out(ODD_LABELS, f"{source.path}, image {key}", images=1, boxes=len(lost)):
            image = _Image.model_validate(entry)
            if uses[key] > 1:
                raise ValueError("its id is used more than once")
            if not (name := image.file_name or image.coco_url):
                raise ValueError("it has no file_name")
            images.append((image, name))
    return images


def _key(image_id: Any) -> str:
    return str(int(image_id) if isinstance(image_id, float) and image_id.is_integer() else image_id)


def _box(annotation: _Annotation, box_format: BoxFormat, dataset: Dataset) -> Box:
    if annotation.category_id not in dataset.categories:
        raise ValueError(f"it has the unlisted category {annotation.category_id}")
    turned = _corners_of(annotation.obb) if annotation.obb else None
    box = corners(annotation.bbox, box_format) if annotation.bbox else _box_around(annotation, turned)
    if not turned and isinstance(annotation.attributes, _Attributes):
        turned = rotated(box, annotation.attributes.rotation)
        box = enclosing(turned) if turned else box
    area = None if layout_of(box_format)[1] else annotation.area
    shapes = annotation.segmentation, annotation.keypoints, turned
    return Box(box, annotation.category_id, bool(annotation.iscrowd), area, *shapes)


def _corners_of(obb: tuple[float, ...]) -> list[float]:
    if len(obb) != 5:
        raise ValueError(f"an obb is a centre, a width, a height and an angle, not {len(obb)} numbers")
    x1, y1, x2, y2 = box = corners(obb[:4], "cxcywh")
    return rotated(box, math.degrees(obb[4])) or [x1, y1, x2, y1, x2, y2, x1, y2]


def _box_around(annotation: _Annotation, turned: list[float] | None) -> Corners:
    shapes = _Shapes.model_validate({"segmentation": annotation.segmentation, "keypoints": annotation.keypoints})
    if isinstance(shapes.segmentation, _RunLengths):
        return corners(hotcoco.mask.to_bbox(shapes.segmentation.model_dump(mode="json")).tolist(), "xywh")
    outline = [value for polygon in shapes.segmentation or () for value in polygon]
    points = shapes.keypoints or []
    labelled = [value for x, y, seen in zip(*[iter(points)] * 3, strict=False) if seen > 0 for value in (x, y)]
    if not (turned or outline or labelled):
        raise ValueError("it has neither a bbox nor a polygon")
    return enclosing(turned or outline or labelled)


def _federated(image: _Image) -> dict[str, list[int]]:
    lists = {name: getattr(image, name) for name in ("neg_category_ids", "not_exhaustive_category_ids")}
    return {name: ids or [] for name, ids in lists.items()} if any(ids is not None for ids in lists.values()) else {}


def _is_coco(source: PackSource) -> bool:
    return isinstance(source.document, dict) and bool({"images", "annotations"} & source.document.keys())


FORMAT = Format("COCO JSON", read_coco, _is_coco, takes_box_format=True)
