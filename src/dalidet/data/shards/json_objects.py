"""Finds the objects in a sample's JSON member: a list of annotations, or parallel lists, at any usual depth."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from dalidet.data.shards.objects import Floats, Hint, Objects, UnclearLabels, is_box_name, is_class_name, is_crowd_name
from dalidet.errors import InputError

Columns = dict[str, Any]  # by key in lower case, one value for each object

_MAX_DEPTH = 4
_LISTS = ("", "objects", "annotations", "anns", "instances", "detections", "targets")  # an empty one is no objects
_SIZED = Hint(("xywh", "cxcywh"), None)  # x and y are a corner in some tools, and the centre in others
_FIELDS = {
    ("xmin", "ymin", "xmax", "ymax"): Hint.fixed("xyxy"),
    ("x_min", "y_min", "x_max", "y_max"): Hint.fixed("xyxy"),
    ("x1", "y1", "x2", "y2"): Hint.fixed("xyxy"),
    ("left", "top", "right", "bottom"): Hint.fixed("xyxy"),
    ("left", "top", "width", "height"): Hint.fixed("xywh"),
    ("cx", "cy", "w", "h"): Hint.fixed("cxcywh"),
    ("x_center", "y_center", "width", "height"): Hint.fixed("cxcywh"),
    ("x", "y", "width", "height"): _SIZED,
    ("x", "y", "w", "h"): _SIZED,
}
_FORMAT_KEYS = ("bbox_mode", "box_mode", "bbox_format", "box_format")
# 0 and 1 are Detectron2's numbers, and the last three are Albumentations' names.
_FORMATS = {"0": "xyxy", "1": "xywh", "xyxy": "xyxy", "xywh": "xywh", "cxcywh": "cxcywh"}
_FORMATS |= {"xyxy_abs": "xyxy", "xywh_abs": "xywh", "pascal_voc": "xyxy", "coco": "xywh", "yolo": "cxcywh"}


class NotJson(InputError):
    """A member that is no JSON at all, and so may never have held labels."""


def objects_in(data: bytes, member: str) -> list[Objects]:
    """One entry for each place that holds boxes. Raises `InputError` if it is not JSON, or they cannot be read."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise NotJson(f"{member} is not JSON: {str(error)[:100]}") from None
    return [
        _objects(f"{'.'.join([*path, name]).strip('.') or 'the list'} in {member}", name, columns, as_list)
        for path, columns, as_list in _tables(document, (), {})
        for name in _box_keys(columns)
    ]


def numbers_in(data: bytes) -> Floats | None:
    """A member that is nothing but a list of numbers, or of lists of them."""
    try:
        return _numbers(value, "") if isinstance(value := json.loads(data), list) else None
    except (ValueError, RecursionError, InputError):
        return None


def holds_objects(data: bytes) -> bool:
    """Whether it has boxes, readable or not, or an empty list of them."""
    try:
        return any(_tables(json.loads(data), (), {}))
    except (ValueError, RecursionError):
        return False


def _tables(value: Any, path: tuple[str, ...], formats: Columns) -> Iterator[tuple[tuple[str, ...], Columns, bool]]:
    """Each table's path and columns, and whether it was a list of annotations. `formats` are stated further out."""
    if isinstance(value, list):
        if not value and "".join(path[-1:]) in _LISTS:
            yield path, {"boxes": []}, True
        elif value and all(isinstance(one, dict) for one in value) and _box_keys(columns := _columns(value)):
            yield path, formats | columns, True
    elif isinstance(value, dict):
        fields = {key.lower(): item for key, item in value.items()}
        formats = formats | {key: fields[key] for key in _FORMAT_KEYS if key in fields}
        keys = [key for key in _box_keys(fields) if not _is_annotated(fields.get(key))]
        if keys:
            first = fields[keys[0]] if keys[0] else fields[next(names for names in _FIELDS if _has(fields, names))[0]]
            is_one = not isinstance(first, list) or bool(keys[0] and first and not isinstance(first[0], list | dict))
            columns = {key: item if isinstance(item, list) else [item] for key, item in fields.items()}
            yield path, formats | columns | ({keys[0]: [first]} if is_one and keys[0] else {}), is_one
        for key, item in fields.items() if len(path) < _MAX_DEPTH else ():
            if key not in keys:
                yield from _tables(item, (*path, key), formats)


def _columns(annotations: list[dict[str, Any]]) -> Columns:
    keys = dict.fromkeys(key for one in annotations for key in one)
    return {key.lower(): [one.get(key) for one in annotations] for key in keys}


def _box_keys(columns: Columns) -> list[str]:
    """An empty key stands for four fields such as xmin."""
    keys = [key for key, value in columns.items() if (is_box_name(key) or key == "bndbox") and value is not None]
    has_class = any(map(is_class_name, columns)) or "name" in columns  # a crop's x, y, width and height has none
    return keys or ([""] if has_class and any(_has(columns, names) for names in _FIELDS) else [])


def _is_annotated(boxes: Any) -> bool:
    """As in {"boxes": [{"label": 1, "xmin": ...}]}, where the key names a list of annotations."""
    return isinstance(boxes, list) and any(isinstance(one, dict) and _box_keys(one) for one in boxes[:1])


def _has(columns: Columns, names: tuple[str, ...]) -> bool:
    return all(name in columns for name in names)


def _objects(origin: str, name: str, columns: Columns, as_list: bool) -> Objects:
    boxes, hint = columns.get(name), Hint.of_name(name)
    if not name or (boxes and all(isinstance(one, dict) for one in boxes)):
        fields = _columns(boxes) if boxes else columns
        if not (names := next((names for names in _FIELDS if _has(fields, names)), None)):
            raise UnclearLabels(f"{origin} has the fields {', '.join(fields)}; expected xmin, ymin, xmax and ymax")
        hint = _FIELDS[names]
        boxes = _numbers([fields[one] for one in names], origin).T
    elif hint == Hint() and (stated := _stated_layout(columns, origin)):
        hint = Hint.fixed(stated)
    elif name in ("bbox", "bboxes"):
        # This is COCO's word for xywh, but outside COCO's own annotations it is used for corners too.
        hint = Hint(unstated="xywh" if as_list and name == "bbox" and "category_id" in columns else None)
    values = _numbers(boxes, origin)
    if values.size and values.shape[1:] != (4,):
        raise InputError(f"{origin} has shape {values.shape}; expected four numbers for each box")
    if not values.size:
        return Objects(origin, np.zeros((0, 4)), hint)
    flags = [_numbers([one or 0 for one in columns[key]], origin) for key in columns if is_crowd_name(key)]
    crowd = np.max(flags, axis=0) if len({one.shape for one in flags}) == 1 else None
    areas = columns.get("area", ())
    has_areas = len(areas) == len(values) and all(isinstance(one, int | float) for one in areas)
    return Objects(
        origin, values, hint, _class_ids(columns, origin), crowd, np.array(areas, float) if has_areas else None
    )


def _stated_layout(columns: Columns, origin: str) -> str | None:
    given = (columns[key] for key in _FORMAT_KEYS if key in columns)
    names = {str(one).lower() for value in given for one in (value if isinstance(value, list) else [value])}
    layouts = {_FORMATS.get(name) for name in names}
    if None in layouts or len(layouts) > 1:
        known = "xyxy, xywh or cxcywh"
        raise UnclearLabels(f"{origin} states the box format {' and '.join(sorted(names))}; expected one of {known}")
    return next(iter(layouts), None)


def _class_ids(columns: Columns, origin: str) -> Floats | None:
    given = {key: value for key, value in columns.items() if is_class_name(key) or key == "name"}
    names = [key for key, value in given.items() if value and (key == "name" or any(map(_is_word, value)))]
    ids = {
        key: _numbers(value, f"{key} beside {origin}").ravel()
        for key, value in given.items()
        if key not in names and not any(isinstance(one, dict) for one in value)
    }
    if names and not ids:
        example = given[names[0]][0]
        raise UnclearLabels(f"{origin} has class names, such as {example!r:.40}, and no ids; add a category_id to each")
    if len({one.tobytes() for one in ids.values()}) > 1:
        raise UnclearLabels(f"{origin} has different class ids under {' and '.join(ids)}; keep one of them")
    return next(iter(ids.values()), None)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and not value.isdigit()


def _numbers(values: Any, origin: str) -> Floats:
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{origin} holds something other than numbers, or lists of unequal length") from None
    if not np.isfinite(numbers).all():
        raise InputError(f"{origin} lacks a value, or holds NaN or infinity")
    return numbers
