"""COCO JSON, also as LVIS, Roboflow, CVAT, Label Studio and FiftyOne write it."""

from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat

from dalidet.boxes import BoxFormat, layout_of
from dalidet.data.datasets.dataset import ODD_BOX, ODD_LABELS, Box, Dataset, corners, enclosing, rotated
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
    iscrowd: bool | None = None
    area: FiniteFloat | None = None
    attributes: Annotated[_Attributes | Any, Field(union_mode="left_to_right")] = None


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: Annotated[int, Field(ge=0, le=2**24)]
    name: str


class _Polygons(BaseModel):
    segmentation: list[list[float]]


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
    if annotation.bbox:
        box = corners(annotation.bbox, box_format)
    elif annotation.segmentation and isinstance(annotation.segmentation, list):
        polygons = _Polygons.model_validate({"segmentation": annotation.segmentation}).segmentation
        box = enclosing([value for polygon in polygons for value in polygon])
    else:
        raise ValueError("it has neither a bbox nor a polygon")
    if isinstance(annotation.attributes, _Attributes):
        box = rotated(box, annotation.attributes.rotation)
    area = None if layout_of(box_format)[1] else annotation.area
    return Box(box, annotation.category_id, bool(annotation.iscrowd), area)


def _federated(image: _Image) -> dict[str, list[int]]:
    lists = {name: getattr(image, name) for name in ("neg_category_ids", "not_exhaustive_category_ids")}
    return {name: ids or [] for name, ids in lists.items()} if any(ids is not None for ids in lists.values()) else {}


def _is_coco(source: PackSource) -> bool:
    return isinstance(source.document, dict) and bool({"images", "annotations"} & source.document.keys())


FORMAT = Format("COCO JSON", read_coco, _is_coco, takes_box_format=True)
