"""Pictures with boxes on them, packed for the page's script to draw."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dalidet.builds.card import Skeleton
from dalidet.client.report.paths import paths_of
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes

LEVELS = np.arange(101) / 100  # the scores that a page tells apart, unless it names more

# These three keep a page under 10 MB.
_PICTURE_BYTES = 4_500_000
_MARKS = 40_000
_SHAPE_BYTES = 1_000_000
_PROMINENCE = 8  # times the bytes and marks of a figure that is seen only when its class is chosen
_FAINT = 0.05  # a score
_ALWAYS_OUTLINED = 10  # marks of a picture
_MIN_SIDE = 96
_QUALITY = 60


class Mark(NamedTuple):
    kind: str
    class_name: str
    box_xywh: Sequence[float]
    score: float | None = None  # for a "label", that of the detection that finds it
    remark: str = ""
    shape: Shapes = NO_SHAPES  # of this one object
    # Its partner in the confusion matrix:
    takes: str = ""  # for a detection, the class of the label
    taken_at: float = -1  # for a label, the score of the detection


class Tally(NamedTuple):
    """One count of a caption. The script makes it from the boxes that it draws."""

    words: str
    kinds: Sequence[str]
    panels: Sequence[int] = (0,)


@dataclass(frozen=True)
class Panel:
    picture: Thumbnail | None  # without it, the boxes stand on a plain ground
    marks: Sequence[Mark] = ()  # the last are left out if there are too many
    title: str = ""


@dataclass(frozen=True, eq=False)
class Figure:
    name: str
    panels: Sequence[Panel]
    note: str = ""  # of all its boxes, so it is dropped while some are not shown


@dataclass(frozen=True)
class Gallery:
    heading: str
    figures: Sequence[Figure]
    intro: str = ""
    by_class: Mapping[int, Sequence[Figure]] = field(default_factory=dict)  # shown in place of `figures`
    class_heading: str = "{name}"  # the script fills in {name}, and {count} from `class_counts`
    class_counts: Mapping[int, int] = field(default_factory=dict)
    for_crops: Sequence[Figure] = ()  # further figures, which only a crop leads to
    tallies: Sequence[Tally] = ()
    follows_slider: bool = False
    skeleton: Skeleton | None = None  # of a page's keypoints


def level_of(scores: Any, levels: NDArray[np.float64]) -> Any:
    """The index of the highest of `levels` that keeps each score; -1 for a negative one."""
    return levels.searchsorted(scores, "right") - 1


def pack(galleries: Mapping[str, Gallery], levels: NDArray[np.float64] = LEVELS) -> dict[str, Any]:
    """Each figure, picture, word and level stands once, and is referred to by its index."""
    weights = {one: 1 for gallery in galleries.values() for some in gallery.by_class.values() for one in some}
    weights |= {one: 1 for gallery in galleries.values() for one in gallery.for_crops}
    weights |= {one: _PROMINENCE for gallery in galleries.values() for one in gallery.figures}
    panels = [(panel, weight) for figure, weight in weights.items() for panel in figure.panels]
    pictures = _fitted(
        {panel.picture: weight for panel, weight in sorted(panels, key=lambda pair: pair[1]) if panel.picture}
    )
    marks_each = _MARKS / max(1, sum(weight for _, weight in panels))
    figure_index, picture_index = ({one: index for index, one in enumerate(some)} for some in (weights, pictures))
    words, skeleton = {"": 0}, next((one.skeleton for one in galleries.values() if one.skeleton), None)

    def word(text: str) -> int:
        return words.setdefault(text, len(words))

    def level(score: float | None) -> int:
        return -1 if score is None else int(level_of(score, levels))

    def packed_mark(one: Mark) -> list[int]:
        texts = map(word, (one.kind, one.class_name, one.remark, one.takes))
        return [*texts, level(one.score), level(one.taken_at), *map(round, one.box_xywh)]

    def packed(panel: Panel, most: int) -> dict[str, Any]:
        left_out = [level(1 if one.kind in ("label", "crowd") else one.score or 1) for one in panel.marks[most:]]
        size = (panel.picture.width, panel.picture.height) if panel.picture else _extent(panel.marks)
        shapes = [one.shape if _is_outlined(one, rank) else NO_SHAPES for rank, one in enumerate(panel.marks[:most])]
        return {
            "title": panel.title,
            "picture": picture_index[panel.picture] if panel.picture else None,
            "size": size,
            "marks": [packed_mark(one) for one in panel.marks[:most]],
            "shapes": paths_of(shapes, skeleton, size, most_bytes=most * _SHAPE_BYTES // _MARKS),
            "leftOutFrom": max(left_out, default=-1),
        }

    figures = [
        {
            "name": one.name,
            "note": one.note,
            "panels": [packed(panel, int(weight * marks_each)) for panel in one.panels],
        }
        for one, weight in weights.items()
    ]
    shown = {
        name: {
            "figures": [figure_index[one] for one in gallery.figures],
            "byClass": {number: [figure_index[one] for one in some] for number, some in gallery.by_class.items()},
            "classHeading": gallery.class_heading,
            "classCounts": gallery.class_counts,
            "forCrops": [figure_index[one] for one in gallery.for_crops],
            "tallies": gallery.tallies,
            "followsSlider": gallery.follows_slider,
        }
        for name, gallery in galleries.items()
    }
    lists = {"pictures": list(pictures.values()), "words": list(words), "levels": levels.tolist()}
    return {"galleries": shown, "figures": figures, **lists}


def _is_outlined(mark: Mark, rank: int) -> bool:
    """Most detections are faint and never looked at, and an outline takes time."""
    return rank < _ALWAYS_OUTLINED or mark.score is None or mark.kind == "label" or not 0 <= mark.score < _FAINT


def _extent(marks: Sequence[Mark]) -> tuple[int, int]:
    corners = [(x + width, y + height) for x, y, width, height in (one.box_xywh for one in marks)]
    width, height = np.max([(64, 48), *corners], axis=0).tolist()
    return round(width), round(height)


def _fitted(weights: Mapping[Thumbnail, int]) -> dict[Thumbnail, str]:
    """As data URLs that share the page's bytes by weight. What a small one leaves goes to the larger."""
    room, claims, urls = _PICTURE_BYTES, sum(weights.values()), {}
    for picture in sorted(weights, key=lambda one: len(one.jpeg) / weights[one]):
        share = room * weights[picture] / claims
        kind, data = ("jpeg", picture.jpeg) if len(picture.jpeg) <= share else ("webp", _shrunk(picture.jpeg, share))
        urls[picture] = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        room, claims = room - len(data), claims - weights[picture]
    return urls


def _shrunk(jpeg: bytes, most_bytes: float) -> bytes:
    picture = Image.open(io.BytesIO(jpeg))
    scale = (2 * max(most_bytes, 1) / len(jpeg)) ** 0.5  # at first, supposing that WebP halves it
    while True:
        side = max(_MIN_SIDE, int(max(picture.size) * scale))
        picture.thumbnail((side, side))
        picture.save(file := io.BytesIO(), "WEBP", quality=_QUALITY, method=2)
        if file.tell() <= most_bytes or side == _MIN_SIDE:
            return file.getvalue()
        scale = 0.95 * (max(most_bytes, 1) / file.tell()) ** 0.5
