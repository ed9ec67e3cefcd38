"""A look at the labels of someone else's shard before any is used, so that a fault that all share is refused once."""

import contextlib
import dataclasses
import io
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from dalidet.admit import Refusal
from dalidet.admit.labels import read_npy
from dalidet.boxes import layout_of
from dalidet.data.shards.json_objects import NotJson
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.label_members import MAX_LABEL_BYTES, find_objects
from dalidet.data.shards.objects import LAYOUTS, Convention, Objects, UnclearLabels, is_class_name
from dalidet.data.shards.sample import Sample
from dalidet.errors import InputError

SURVEYED = 32  # samples of a shard

_SHARED = 0.2  # a fault in this share of the samples with boxes is the shard's
_OVERHANG = 1.1  # of the image's side
_MAX_IMAGE_BYTES = 1 << 27


def has_plain_rows(sample: Sample) -> bool:
    """Whether its labels are one `.npy` of (n, 5)."""
    with contextlib.suppress(InputError, Refusal):
        return read_npy(sample.labels(MAX_LABEL_BYTES)).shape[1:] == (5,)
    return False


def survey(shard: str, samples: Sequence[Sample], convention: Convention, *, labels_optional: bool) -> bool:
    """Whether the samples need `find_objects`. Raises `InputError` if their labels cannot be read for certain."""
    faults: list[tuple[str, InputError]] = []
    found = with_boxes = 0
    for sample in samples:
        try:
            if objects := find_objects(sample.members, sample.read, convention):
                found += 1
                objects.rows(convention)
                _check_layout(objects, convention, sample)
            elif not labels_optional or sample.has_labels:
                _check_has_rows(sample)
            with_boxes += bool(len(objects.boxes) if objects else has_plain_rows(sample))
        except InputError as error:
            if not (labels_optional and isinstance(error, NotJson)):
                faults.append((sample.key, error))
    unclear = [fault for fault in faults if isinstance(fault[1], UnclearLabels)]
    if unclear and len(unclear) >= _SHARED * (with_boxes + len(unclear)):
        raise InputError(f"{shard}: sample {unclear[0][0]}: {unclear[0][1]}")
    if faults and len(faults) == len(samples):
        raise InputError(f"{shard}: sample {faults[0][0]}: {faults[0][1]}")
    if not found and not any(map(has_plain_rows, samples)):
        _check_not_class_ids(shard, samples)
    return bool(found or unclear)


def _check_has_rows(sample: Sample) -> None:
    if not sample.has_labels and any(extension(name) == "json" for name in sample.members):
        raise InputError(
            "it has no .npy, and its JSON has no boxes under a known key; "
            'write them as {"boxes": [[...]], "labels": [...]}, or as a list of COCO annotations'
        )
    if sample.has_labels:
        dataclasses.replace(sample, problem=None).labels(_MAX_IMAGE_BYTES)  # raises if several may hold them


def _check_not_class_ids(shard: str, samples: Iterable[Sample]) -> None:
    """A list of five is one row, unless its name or the lists of other samples show it to be class ids."""
    for sample in samples:
        with contextlib.suppress(InputError, Refusal):
            array = read_npy(sample.labels(MAX_LABEL_BYTES))
            if array.ndim == 1 and array.size and (array.size != 5 or _names_class_ids(sample.label_names()[0])):
                break
    else:
        return
    raise InputError(
        f"{shard}: sample {sample.key}: {sample.label_names()[0]} is a list of {array.size} numbers, such as class "
        "ids, and no member holds boxes; add them as boxes.npy of (n, 4)"
    )


def _names_class_ids(member: str) -> bool:
    return is_class_name(stem := member.lower().removesuffix(".npy")) and stem not in ("label", "labels")


def _check_layout(objects: Objects, convention: Convention, sample: Sample) -> None:
    """The numbers cannot prove a layout, but they can contradict one."""
    if not (real := objects.boxes.max(axis=1, initial=-1) != -1).any():
        return
    layout, normalised = objects.layout(convention), layout_of(convention.label_format)[1]
    corners, largest, side = objects.corners(layout)[real], objects.boxes.max(), _longest_side(sample)
    limit = _OVERHANG * (1 if normalised else side or np.inf)
    if normalised and largest > 2:
        cause = f"its values, up to {largest:g}, are pixels"
    elif not normalised and 0 < largest < 1.5 and (side or 9) > 8:
        cause = f"its values, none over {largest:.3g}, are normalised"
    elif (corners[:, 2:] < corners[:, :2]).any():
        cause = "a box then ends before it begins"
    elif corners.max() > limit >= largest and (objects.boxes[:, 2:] >= objects.boxes[:, :2]).all():
        cause = "a box then runs far out of the image"
    elif not _areas_fit(objects, layout) and any(_areas_fit(objects, other) for other in LAYOUTS):
        cause = "its areas are those of another layout"
    else:
        return
    read_as = layout + ("_normalised" if normalised else "")
    is_fixed = len(objects.hint.allowed) == 1 and "its values" not in cause
    advice = "correct the boxes or their name" if is_fixed else "build with the label_format that the boxes have"
    raise UnclearLabels(f"{objects.origin} cannot be {read_as}: {cause}; {advice}")


def _areas_fit(objects: Objects, layout: str) -> bool:
    corners = objects.corners(layout)
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    return objects.areas is not None and np.allclose(areas, objects.areas, rtol=1e-3)


def _longest_side(sample: Sample) -> int | None:
    """From the headers. The longest, since an image may be stored turned."""
    with contextlib.suppress(Exception):  # Pillow's parsers raise many types on bad bytes
        files = (sample.read(name, _MAX_IMAGE_BYTES) for name in sample.members if is_image(name))
        return max(max(Image.open(io.BytesIO(file)).size) for file in files)
    return None
