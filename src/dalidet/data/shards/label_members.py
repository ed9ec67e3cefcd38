"""Which members of a sample hold its objects, where that is not one `.npy` of rows."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal
from dalidet.admit.labels import read_npy
from dalidet.data.shards.json_objects import NotJson, numbers_in, objects_in
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.objects import (
    Convention,
    Hint,
    Objects,
    UnclearLabels,
    is_box_name,
    is_class_name,
    is_crowd_name,
)
from dalidet.errors import InputError

MemberArrays = dict[str, NDArray[Any]]  # by member
ReadMember = Callable[[str, int], bytes]

MAX_LABEL_BYTES = 1 << 24
PREFERRED_LABELS = ("label.npy", "labels.npy", "npy")


def find_objects(members: Collection[str], read: ReadMember, convention: Convention) -> Objects | None:
    """None if the sample has rows of a box and its class, or no boxes that could be told by a name or a shape."""
    arrays = _arrays(members, read)
    rows = [name for name, array in arrays.items() if array.shape[1:] == (5,) and extension(name) == "npy"]
    if any(name.lower() in PREFERRED_LABELS for name in rows):
        return None
    if convention.has_image_classes:
        arrays.pop("classes.npy", None)
    if rows:
        if ids := [name for name in arrays if name.lower() in PREFERRED_LABELS]:
            raise UnclearLabels(
                f"{rows[0]} has five columns and {ids[0]} lies beside it, so either may hold the classes; "
                "keep one .npy of (n, 5), or boxes of (n, 4) and their class ids"
            )
        return None
    found = _in_arrays(arrays) or _in_json(members, read, is_needed=not arrays)
    if len(found) > 1 and any(len(one.boxes) for one in found):
        raise UnclearLabels(f"both {found[0].origin} and {found[1].origin} may hold the boxes; keep one of them")
    return _completed(found[0], arrays) if found else None


def _arrays(members: Collection[str], read: ReadMember) -> MemberArrays:
    """A member that cannot be read is a fault only if its name says that it holds labels."""
    arrays, faults = {}, []
    for name in members:
        is_named = any(test(_stem(name)) for test in (is_box_name, is_class_name, is_crowd_name))
        try:
            if extension(name) == "npy":
                arrays[name] = _array(read(name, MAX_LABEL_BYTES))
            elif is_named and extension(name) == "json":
                if (numbers := numbers_in(read(name, MAX_LABEL_BYTES))) is not None:
                    arrays[name] = numbers
            elif is_box_name(_stem(name)) and not is_image(name):
                raise InputError("boxes are read only from .npy and .json members")
        except (InputError, Refusal) as error:
            if is_named:
                faults.append(f"{name}: {error}")
    if faults and not any(array.shape[1:] == (5,) for array in arrays.values()):
        raise InputError(faults[0])
    return arrays


def _array(data: bytes) -> NDArray[Any]:
    return read_npy(data.replace(b"'|b1'", b"'|u1'", 1))  # crowd flags are often booleans


def _in_arrays(arrays: MemberArrays) -> list[Objects]:
    if [(extension(name), array.shape) for name, array in arrays.items()] in ([("npy", (5,))], [("npy", (0,))]):
        return []  # one row, or none
    names = [name for name in arrays if is_box_name(_stem(name))] or [
        name for name, array in arrays.items() if array.shape[1:] == (4,) and (array.size or len(arrays) > 1)
    ]
    if not any(is_box_name(_stem(name)) or "box" in name.lower() for name in names):  # a pose is (4, 4) too
        names = [name for name in names if name.lower() in PREFERRED_LABELS]
    for name in names:
        if (shape := arrays[name].shape)[1:] != (4,) and shape != (4,) and arrays[name].size:
            raise InputError(f"{name} has shape {shape}; expected (n, 4), with the class ids in labels.npy")
    return [Objects(name, arrays[name].reshape(-1, 4).astype(np.float64), Hint.of_name(_stem(name))) for name in names]


def _in_json(members: Collection[str], read: ReadMember, *, is_needed: bool) -> list[Objects]:
    found = []
    for name in (name for name in members if extension(name) == "json"):
        try:
            found += objects_in(read(name, MAX_LABEL_BYTES), name if name != "json" else "the .json")
        except NotJson:
            if is_needed:
                raise
    return found


def _completed(objects: Objects, arrays: MemberArrays) -> Objects:
    """With the class ids, crowd flags and areas that are members of their own."""
    others = {name: array.ravel().astype(np.float64) for name, array in arrays.items() if name != objects.origin}
    changes: dict[str, Any] = {}
    if objects.class_ids is None:
        ids = [name for name in others if is_class_name(_stem(name))] or [name for name in others if name == "npy"]
        if len(ids) > 1 and any(not np.array_equal(others[ids[0]], others[name]) for name in ids):
            raise UnclearLabels(f"both {ids[0]} and {ids[1]} may hold the class ids of {objects.origin}; keep one")
        changes["class_ids"] = others[ids[0]] if ids else None
    for name, column in others.items():
        if is_crowd_name(_stem(name)) or _stem(name) in ("area", "areas"):
            changes["crowd" if is_crowd_name(_stem(name)) else "areas"] = column
    return dataclasses.replace(objects, **changes)


def _stem(name: str) -> str:
    return name.lower().rpartition(".")[0].rpartition(".")[2]
