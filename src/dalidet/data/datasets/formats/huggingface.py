"""Hugging Face detection data sets: Parquet files, or a folder of images with a `metadata.jsonl`."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel

from dalidet.boxes import BoxFormat, layout_of
from dalidet.data.classes import Names
from dalidet.data.datasets.dataset import ODD_BOX, ODD_LABELS, Box, Dataset, corners, image_ids, numbered
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.parquet import ParquetRows
from dalidet.data.datasets.source import PackSource
from dalidet.data.datasets.splits import choose_split, kind_of, sibling_splits
from dalidet.errors import InputError
from dalidet.files import read_text

TableRow = dict[str, Any]

_BOXES = ("bbox", "bboxes", "boxes", "box")
_CLASSES = ("category", "categories", "category_id", "category_ids", "label", "labels", "class", "classes", "class_id")


class _Object(BaseModel):
    bbox: list[float]
    category: int | str
    iscrowd: bool | None = None
    area: float | None = None


def read_hugging_face(source: PackSource) -> Dataset:
    dataset, files = Dataset(), _files(source.path)
    split = choose_split(list(files), source.split, source.path, dataset.remarks)
    rows = [row for file in files[split] for row in _rows(file, dataset)]
    if not (box_format := source.box_format):
        formats = ", ".join(get_args(get_args(BoxFormat)[0]))
        raise InputError(
            f"{source.path} is a Hugging Face data set, which does not say how its boxes are written; look at its "
            f"README, and give --box-format with one of {formats}"
        )
    others = [file for name in files if name != split for file in files[name]] or sibling_splits(files[split][0])
    dataset.categories = _class_names(files[split][0], [row for _, _, row in rows], others, dataset.doubts)
    numbers = {name: number for number, name in dataset.categories.items()}
    found = (
        PackSource(files[split][0], source.images).finder().find(row["file_name"] for *_, row in rows if _is_apart(row))
    )
    ids = image_ids([str(row.get("image_id")) for *_, row in rows])
    for (where, embedded, row), number in zip(rows, ids, strict=True):
        with dataset.leaving_out(ODD_LABELS, where, images=1):
            boxes = []
            for entry in _objects(row):
                with dataset.leaving_out(ODD_BOX, where, boxes=1):
                    boxes.append(_box(_Object.model_validate(entry), box_format, numbers, dataset.categories))
            place = found[row["file_name"]] if _is_apart(row) else Path(row.get("file_name") or str(number))
            if not (embedded or _is_apart(row)):
                place = "it has neither an image nor a file_name"
            size = (row["height"], row["width"]) if _has_size(row) else (None, None)
            dataset.add(place, number, boxes, where, size, normalised=layout_of(box_format)[1], embedded=embedded)
    return dataset


def _files(path: Path) -> dict[str, list[Path]]:
    """By split, which is the start of a file's name or the name of its folder."""
    files = [path]
    if path.is_dir():
        patterns = ("[!.]*.parquet", "data/[!.]*.parquet", "data/*/[!.]*.parquet", "metadata.jsonl")
        files = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
    splits = defaultdict(list)
    for file in files:
        stem, folder = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", file.stem), file.absolute().parent.name
        splits[folder if not kind_of(stem, loosely=True) and (kind_of(folder) or not stem) else stem].append(file)
    return splits


def _rows(file: Path, dataset: Dataset) -> Iterator[tuple[str, Any, TableRow]]:
    """Where each stands, a reader of its picture if that is in the file, and its other values."""
    if file.suffix.lower() == ".parquet":
        table = ParquetRows(file)
        for index, (row, has_picture) in enumerate(table):
            embedded = functools.partial(table.picture, index) if has_picture else None
            yield f"{file}, row {index}", embedded, row | {"is_embedded": has_picture}
        return
    for number, line in enumerate(read_text(file).split("\n"), 1):
        with dataset.leaving_out(ODD_LABELS, where := f"{file}, line {number}", images=1):
            if line.strip() and not isinstance(row := json.loads(line), dict):
                raise ValueError("it is not a JSON object")
            if line.strip():
                yield where, None, row


def _is_apart(row: TableRow) -> bool:
    return isinstance(row.get("file_name"), str) and not row.get("is_embedded")


def _has_size(row: TableRow) -> bool:
    return all(isinstance(row.get(side), int | float) and row[side] > 0 for side in ("height", "width"))


def _objects(row: TableRow) -> list[TableRow]:
    """From a list of objects or from lists of their fields, in one column or in the row itself."""
    holders = [
        value for value in row.values() if _key(value[0] if value and isinstance(value, list) else value, _BOXES)
    ]
    if len(holders) > 1:
        raise ValueError("it has boxes in more than one column")
    holder = holders[0] if holders else row
    if isinstance(holder, dict):
        if not (boxes := _key(holder, _BOXES)):
            if any(row.get(name, 0) in (None, []) for name in ("objects", "annotations")):
                return []
            raise ValueError(f"it has no boxes, such as objects.bbox, among {', '.join(row)}")
        count, classes = len(holder[boxes] or []), _key(holder, _CLASSES) or ""
        if count and not (isinstance(holder.get(classes), list) and len(holder[classes]) == count):
            raise ValueError(f"its {count} boxes do not each have a class, in a field such as category")
        lists = {key: values for key, values in holder.items() if isinstance(values, list) and len(values) == count}
        holder = [{key: values[index] for key, values in lists.items()} for index in range(count)]
    return [
        one | {"bbox": one.get(_key(one, _BOXES)), "category": one.get(_key(one, _CLASSES))}
        for one in holder
        if isinstance(one, dict)
    ]


def _key(holder: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in holder), None) if isinstance(holder, dict) else None


def _box(one: _Object, box_format: BoxFormat, numbers: dict[str, int], names: Names) -> Box:
    category = numbers.get(one.category) if isinstance(one.category, str) else one.category
    if category is None or category not in names:
        raise ValueError(f"class {one.category} is not among the names")
    area = None if layout_of(box_format)[1] else one.area
    return Box(corners(one.bbox, box_format), category, bool(one.iscrowd), area)


def _class_names(file: Path, rows: list[TableRow], others: list[Path], doubts: list[str]) -> Names:
    """The ClassLabel of the features or of the README. Without one, all the splits' values."""
    if stated := _class_label(_features(file)):
        return stated
    values = set()
    for row in rows + [row for other in others for *_, row in _rows(other, Dataset())]:
        with suppress(ValueError):
            values |= {one["category"] for one in _objects(row) if isinstance(one["category"], int | str)}
    if any(isinstance(value, str) for value in values):
        return dict(enumerate(numbered(map(str, values))))
    doubts.append("the classes have numbers but no names; name them with the --classes of replay and verify")
    return {int(value): f"class {value}" for value in sorted(values) if 0 <= int(value) <= 2**24}


def _features(file: Path) -> list[Any]:
    found = [ParquetRows(file).features() if file.suffix.lower() == ".parquet" else None]
    for readme in (folder / "README.md" for folder in file.absolute().parents[:2]):
        with suppress(OSError, InputError, yaml.YAMLError):
            if head := re.match(r"---\n(.*?)\n---", read_text(readme), re.DOTALL):
                found.append(yaml.load(head[1], yaml.BaseLoader))
    return found


def _class_label(node: Any, under: str | None = None) -> Names | None:
    """The first list of names that lies under a field for classes."""
    if isinstance(node, list):
        return next(filter(None, (_class_label(one, under) for one in node)), None)
    if not isinstance(node, dict):
        return None
    if under and isinstance(names := node.get("names"), list | dict):
        return {int(key): str(name) for key, name in (enumerate(names) if isinstance(names, list) else names.items())}
    under = node["name"] if node.get("name") in _CLASSES else under
    inner = sorted(node.items(), key=lambda item: item[0] in _CLASSES)  # an object's class comes before the image's
    return next(filter(None, (_class_label(value, key if key in _CLASSES else under) for key, value in inner)), None)


def _is_hugging_face(source: PackSource) -> bool:
    return bool(_files(source.path)) if source.path.is_dir() else source.path.suffix.lower() in (".parquet", ".jsonl")


FORMAT = Format(
    "Hugging Face Parquet or metadata.jsonl",
    read_hugging_face,
    _is_hugging_face,
    has_splits=True,
    takes_box_format=True,
)
