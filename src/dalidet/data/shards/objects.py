"""The boxes and class ids of a sample that does not keep them as one `.npy` of rows, and their layout."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import BoxFormat, corners_of, layout_of
from dalidet.builds.card import Card
from dalidet.errors import InputError

Floats = NDArray[np.float64]

LAYOUTS = ("xyxy", "xywh", "cxcywh")

_BOX_NAME = re.compile(r"((gt|target)_)?(b|bounding_?)?box(es|s)?|((b|bounding_?)?box(es)?_)?(xyxy|xywh|cxcywh)n?")
_CLASS_NAME = re.compile(r"((gt|box|bbox|target|class)_)?(labels?|class(es)?|cls|categor(y|ies))(_?(ids?|idx|index))?")
_CROWD_NAMES = ("iscrowd", "is_crowd", "difficult")


class UnclearLabels(InputError):
    """The fault lies in how the labels are kept, so other samples are likely to share it."""


def is_box_name(name: str) -> bool:
    return bool(_BOX_NAME.fullmatch(name.lower()))


def is_class_name(name: str) -> bool:
    return bool(_CLASS_NAME.fullmatch(name.lower()))


def is_crowd_name(name: str) -> bool:
    return name.lower() in _CROWD_NAMES


class Convention(NamedTuple):
    """What a build says about labels."""

    label_format: BoxFormat
    is_stated: bool  # by the recipe, and not only the default
    has_image_classes: bool = False  # then classes.npy is about the image, not its boxes

    @classmethod
    def of(cls, card: Card) -> Self:
        stated = "label_format" in card.recipe or card.label_format != "xyxy"
        return cls(card.label_format, stated, bool(card.sample and card.sample.image_classes))


class Hint(NamedTuple):
    """What the names in a member say about the layout of its boxes."""

    allowed: tuple[str, ...] = LAYOUTS
    unstated: str | None = "xyxy"  # the layout for a build that states none; None if there are two readings

    @classmethod
    def fixed(cls, layout: str) -> Self:
        return cls((layout,), layout)

    @classmethod
    def of_name(cls, name: str) -> Self:
        name = name.lower()
        if layout := re.search("xyxy|cxcywh|(?<=_)xywh", name):
            return cls.fixed(layout[0])
        if "xywh" in name:  # Ultralytics calls a centre and a size so
            return cls(("xywh", "cxcywh"), None)
        return cls()


@dataclass(frozen=True, eq=False)
class Objects:
    origin: str  # the member and key of the boxes, for messages
    boxes: Floats  # (n, 4), as they are stored
    hint: Hint
    class_ids: Floats | None = None  # these three are (n,)
    crowd: Floats | None = None
    areas: Floats | None = None

    def __post_init__(self) -> None:
        for what, column in {"class ids": self.class_ids, "crowd flags": self.crowd, "areas": self.areas}.items():
            if column is not None and column.shape != (len(self.boxes),):
                raise InputError(f"{self.origin} has {len(self.boxes)} boxes, but there are {column.size} {what}")

    def layout(self, convention: Convention) -> str:
        """The one that the names fix, or else the build's. It is never taken from the numbers."""
        allowed, built = self.hint.allowed, layout_of(convention.label_format)[0]
        if len(allowed) == 1 or not len(self.boxes):
            return allowed[0]
        if chosen := built if convention.is_stated else self.hint.unstated:
            if chosen in allowed:
                return chosen
            cause = f"holds {' or '.join(allowed)} boxes, but the build's label_format is {convention.label_format}"
            advice = "build with the label_format that they have"
        else:
            cause = f"may hold {' or '.join(allowed)} boxes, and the build states no label_format"
            advice = "build with the one that they have, such as --label-format xywh for COCO's"
        raise UnclearLabels(f"{self.origin} {cause}; {advice}")

    def corners(self, layout: str) -> Floats:
        """As `x1, y1, x2, y2`, on their own scale."""
        box_format: Any = layout
        return np.asarray(corners_of(self.boxes, box_format, (1, 1)))

    def rows(self, convention: Convention) -> Floats:
        """(n, 5), in the layout of the build's `label_format`."""
        if self.class_ids is None and len(self.boxes):
            raise UnclearLabels(f"{self.origin} has no class ids beside it; call them labels or category_id")
        layout, wanted, boxes = self.layout(convention), layout_of(convention.label_format)[0], self.boxes
        if layout != wanted:
            low, high = np.split(self.corners(layout), 2, axis=1)
            pair = {"xyxy": (low, high), "xywh": (low, high - low), "cxcywh": ((low + high) / 2, high - low)}[wanted]
            boxes = np.where(self.boxes.max(axis=1, keepdims=True) == -1, -1, np.hstack(pair))  # padding stays so
        return np.column_stack([boxes, np.zeros(0) if self.class_ids is None else self.class_ids])
