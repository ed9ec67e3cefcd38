"""An annotated data set, as every format is read."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from dalidet.boxes import BoxFormat, layout_of
from dalidet.data.classes import Names
from dalidet.errors import InputError, explain

Corners = tuple[float, float, float, float]

ODD_BOX = "an annotation that gives no box"
ODD_LABELS = "labels that cannot be read"
NO_PICTURE = "no image file"
NO_LABELS = "not labelled"
REPEATED = "an exact repeat"  # the one reason for which nothing is lost
MODEL_LABELLED = "these labels are model-labelled, so an AP on them shows agreement, not accuracy"


class RowRuns(NamedTuple):
    """CVAT's mask: runs that go along the rows of its box, and start outside the mask."""

    box_xywh: list[int]
    runs: list[int]


@dataclass(frozen=True)
class Box:
    """An object. Its mask and keypoints are as the file gave them, and are checked when they are packed."""

    xyxy: Corners
    category_id: int
    ignored: bool = False  # COCO's iscrowd, VOC's difficult
    area: float | None = None
    mask: Any = None  # COCO's segmentation, or `RowRuns`
    keypoints: Any = None  # x, y and visibility of each point in turn
    turned: list[float] | None = None  # x and y of each of an oriented box's corners


@dataclass(frozen=True)
class Picture:
    path: Path
    image_id: int | str
    boxes: list[Box] = field(default_factory=list)
    declared_hw: tuple[int, int] | None = None
    normalised: bool = False  # boxes run from 0 to 1
    federated: dict[str, list[int]] = field(default_factory=dict)  # LVIS's lists of categories
    embedded: Callable[[], bytes] | None = None  # for a file that lies inside another; `path` then only names it


@dataclass(frozen=True)
class Omission:
    reason: str  # one of a few, by which the account groups them
    detail: str
    images: int
    boxes: int


@dataclass
class Dataset:
    categories: Names = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # which split or file was read, and which not
    doubts: list[str] = field(default_factory=list)  # what was packed, but may not be what its owner meant
    model_labelled: bool = False
    sigmas: Sequence[Any] = ()  # of the keypoints, as they were given

    def name_classes(self, numbers: dict[str, int]) -> None:
        self.categories = {number: name for name, number in numbers.items()}

    def add(
        self,
        place: Path | str,
        image_id: int | str,
        boxes: list[Box],
        where: object = "",
        size_hw: Sequence[str | float | None] = (None, None),
        **facts: Any,
    ) -> None:
        """Adds a `Picture`, unless `place` is the reason why it has no file, or its declared size is no numbers."""
        if isinstance(place, str):
            self.leave_out(NO_PICTURE, f"{where}: {place}" if where else place, images=1, boxes=len(boxes))
            return
        with self.leaving_out(ODD_LABELS, where, images=1, boxes=len(boxes)):
            height, width = (int(float(side or 0)) for side in size_hw)
            declared_hw = (height, width) if height and width else None
            self.pictures.append(Picture(place, image_id, boxes, declared_hw, **facts))

    def leave_out(self, reason: str, detail: str, *, images: int = 0, boxes: int = 0) -> None:
        self.omissions.append(Omission(reason, detail, images, boxes))

    @contextmanager
    def leaving_out(self, reason: str, where: object, *, images: int = 0, boxes: int = 0) -> Iterator[None]:
        """Turns a `ValueError` or an `InputError` in the block into an omission."""
        try:
            yield
        except (ValueError, OverflowError, InputError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else str(error)
            detail = cause if cause.startswith(str(where)) else f"{where}: {cause}"
            self.leave_out(reason, detail, images=images, boxes=boxes)


def corners(values: Sequence[float], box_format: BoxFormat = "xyxy") -> Corners:
    """In the units of `values`. Raises `ValueError` for what is no box."""
    if len(values) != 4 or not all(map(math.isfinite, values)):
        raise ValueError(f"a box has four finite numbers, not {list(values)[:8]}")
    (x, y, third, fourth), (layout, _) = values, layout_of(box_format)
    width, height = (third - x, fourth - y) if layout == "xyxy" else (third, fourth)
    if min(width, height) < 0:
        raise ValueError(f"the box {list(values)} has {'swapped corners' if layout == 'xyxy' else 'a negative size'}")
    if layout == "cxcywh":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return (x, y, third, fourth) if layout == "xyxy" else (x, y, x + width, y + height)


def enclosing(points_xy: Sequence[float]) -> Corners:
    if len(points_xy) < 4 or len(points_xy) % 2 or not all(map(math.isfinite, points_xy)):
        raise ValueError("its points are not pairs of finite numbers")
    return min(points_xy[::2]), min(points_xy[1::2]), max(points_xy[::2]), max(points_xy[1::2])


def rotated(box: Corners, degrees: float, pivot: complex | None = None) -> list[float] | None:
    """The corners of a box in pixels that is turned clockwise about `pivot`, by default its centre. None if upright."""
    if not degrees:
        return None
    x1, y1, x2, y2 = box
    pivot = complex(x1 + x2, y1 + y2) / 2 if pivot is None else pivot
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    points = [pivot + (complex(x, y) - pivot) * turn for x, y in ((x1, y1), (x2, y1), (x2, y2), (x1, y2))]
    return [round(value, 9) for point in points for value in (point.real, point.imag)]


def numbered(names: Iterable[str]) -> dict[str, int]:
    """For formats that give classes no numbers: from 0, in the order of their names."""
    return {name: number for number, name in enumerate(sorted(set(names)))}


def image_ids(names: Sequence[str]) -> list[int]:
    """The names as numbers if all are distinct numbers, as COCO's file names are; else 1, 2, 3 and so on."""
    numbers = [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 19]
    return numbers if len(set(numbers)) == len(names) else list(range(1, len(names) + 1))
