"""Masks, held as the server's grids or as run lengths. Pixels are made only when they are asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, box_area, corners_of, intersection
from dalidet.builds.card import Card, Skeleton
from dalidet.tasks.boxes import Arrays, Pair, Shapes, Sightings, Sketch, TensorTypes
from dalidet.tasks.mask_grids import GRID_FIELDS, Grids
from dalidet.tasks.outlines import rings_of
from dalidet.tasks.run_lengths import Patch, counts_of, decode, encode, patch_of


@dataclass(frozen=True, eq=False)
class Masks(Shapes):
    size_hw: tuple[int, int]  # of the picture
    held: Grids | NDArray[np.object_]  # or each mask's `counts`, as a string

    name = "masks"
    json_key = "mask"
    # The last two never come from a server.
    tensor_names = ("MASK_SIZE", "MASK_GRIDS", "MASK_LOGITS", "MASK_CROPS", "MASK_RUNS")

    @classmethod
    def from_pixels(cls, masks: NDArray[Any]) -> Self:
        """From (n, height, width)."""
        _, height, width = masks.shape
        return cls.from_patches((Patch(0, 0, mask != 0) for mask in masks), (height, width))

    @classmethod
    def from_patches(cls, patches: Iterable[Patch], size_hw: tuple[int, int]) -> Self:
        return cls(size_hw, np.array([encode(patch, size_hw) for patch in patches], object))

    @classmethod
    def from_run_lengths(cls, masks: Sequence[Mapping[str, Any]], size_hw: tuple[int, int]) -> Self:
        """From COCO's `size` and `counts`, which may be a string, bytes or a list."""
        if others := {tuple(mask["size"]) for mask in masks} - {size_hw}:
            raise ValueError(f"expected masks of height and width {size_hw}, not {others.pop()}")
        return cls(size_hw, np.array([_text_of(mask) for mask in masks], object))

    def run_lengths(self) -> list[dict[str, Any]]:
        """As pycocotools and hotcoco read them."""
        return [{"size": list(self.size_hw), "counts": one} for one in self._counts()]

    def patches(self) -> Iterator[Patch]:
        """Each mask's pixels, in a rectangle around it."""
        if isinstance(self.held, Grids):
            return (patch_of(edges, self.size_hw[0]) for edges in self.held.edges(self.size_hw))
        return (decode(counts, self.size_hw[0]) for counts in self.held)

    def pixels(self) -> NDArray[np.bool_]:
        """(n, height, width)."""
        masks = np.zeros((len(self.held), *self.size_hw), bool)
        for mask, patch in zip(masks, self.patches(), strict=True):
            mask[patch.region] = patch.pixels
        return masks

    @classmethod
    def tensors(cls, card: Card) -> TensorTypes:
        return {
            "MASK_SIZE": ("int32", (2,)),
            "MASK_GRIDS": ("float32", (card.max_detections, len(GRID_FIELDS))),
            "MASK_LOGITS": ("int8", (card.mask_logits,)),
        }

    @classmethod
    def from_outputs(cls, outputs: Arrays, count: int) -> Self:
        height, width = outputs["MASK_SIZE"].tolist()
        if "MASK_RUNS" in outputs:
            return cls((height, width), np.array(outputs["MASK_RUNS"].tobytes().decode().split()[:count], object))
        crops = outputs["MASK_CROPS" if "MASK_CROPS" in outputs else "BOXES"]
        return cls((height, width), Grids(outputs["MASK_LOGITS"], outputs["MASK_GRIDS"][:count], crops[:count]))

    def as_outputs(self) -> Arrays:
        size = {"MASK_SIZE": np.array(self.size_hw, np.int32)}
        if not isinstance(self.held, Grids):
            return {**size, "MASK_RUNS": np.frombuffer(" ".join(self.held).encode(), np.uint8)}
        return {
            **size,
            "MASK_GRIDS": self.held.table,
            "MASK_LOGITS": self.held.used_logits,
            "MASK_CROPS": self.held.crops,
        }

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        height, width = values[0]["size"]
        return cls.from_run_lengths(values, (height, width))

    def to_json(self) -> list[Any]:
        return self.run_lengths()

    def add_to_supervision(self, detections: Any) -> None:
        detections.mask = self.pixels()

    def has_rows(self, count: int) -> bool:
        return len(self.held) == count

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.size_hw, self.held[rows])

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        """Masks of unequal pictures keep their coordinates, as boxes do, in a picture that holds them all."""
        size_hw = max(one.size_hw[0] for one in several), max(one.size_hw[1] for one in several)
        grids = [one.held for one in several if isinstance(one.held, Grids)]
        if len(grids) == len(several):
            return cls(size_hw, Grids.concatenate(grids))
        alike = (one if one.size_hw == size_hw else one.moved((1, 1), (0, 0), size_hw) for one in several)
        return cls.from_run_lengths([mask for one in alike for mask in one.run_lengths()], size_hw)

    def compact(self) -> Self:
        """As run lengths."""
        return type(self)(self.size_hw, self._counts())

    def moved(self, scale_xy: Pair, shift_xy: Pair, size_hw: tuple[int, int]) -> Self:
        if isinstance(self.held, Grids):
            return type(self)(size_hw, self.held.moved(scale_xy, shift_xy))
        return self.from_patches((_moved(patch, scale_xy, shift_xy, size_hw) for patch in self.patches()), size_hw)

    def overlap(self, others: Self, boxes: Boxes, other_boxes: Boxes) -> NDArray[Any]:
        if not len(self.held) or not len(others.held):
            return np.zeros((len(self.held), len(others.held)))
        if self.size_hw != others.size_hw:
            raise ValueError(f"masks of height and width {self.size_hw} and {others.size_hw} cannot be compared")
        return hotcoco.primitives.mask_iou(self.run_lengths(), others.run_lengths(), [False] * len(others.held))

    def errors_against(self, others: Self, boxes: Boxes, cushion_px: float) -> NDArray[Any]:
        """The share of their pixels that only one of the two masks has."""
        pairs = [list(pair) for pair in zip(self.run_lengths(), others.run_lengths(), strict=True)]
        both, either = (
            np.array([hotcoco.mask.area(hotcoco.mask.merge(one, is_cut)) for one in pairs], float)
            for is_cut in (True, False)
        )
        return np.asarray((either - both) / (either + cushion_px**2))

    def overlap_within(self, others: Self, window: Boxes, of_boxes: NDArray[Any]) -> NDArray[Any]:
        frame = hotcoco.mask.frPyObjects([window[[0, 1, 2, 1, 2, 3, 0, 3]].tolist()], *self.size_hw)
        first, second = (
            [hotcoco.mask.merge([one, *frame], True) for one in some.run_lengths()] for some in (self, others)
        )
        return hotcoco.primitives.mask_iou(first, second, [False] * len(second))

    def joined(self, sightings: Sightings) -> Self:
        """The views that show a pixel vote on it. Only the box around the pieces is made as pixels."""
        hull = np.ceil(sightings.hull).clip(0, self.size_hw[::-1] * 2).astype(int)
        left, top, right, bottom = hull.tolist()
        votes = np.zeros((bottom - top, right - left), np.float32)
        for patch, say, window in zip(self.patches(), sightings.say.tolist(), sightings.windows, strict=True):
            rows, columns = patch.region
            shown, held = intersection(
                np.array([window.round(), [columns.start, rows.start, columns.stop, rows.stop]], int), hull
            )
            votes[_region(shown, left, top)] -= say
            votes[_region(held, left, top)][patch.pixels[_region(held, patch.left, patch.top)]] += 2 * say
        return self.from_patches([Patch(left, top, votes > 0)], self.size_hw)

    def boxes_around(self, voted: Boxes) -> Boxes:
        """A side moves out to its mask's, where that lies more than a pixel beyond it."""
        own = corners_of(np.array([hotcoco.mask.to_bbox(one) for one in self.run_lengths()]), "xywh", self.size_hw)
        return np.where(((own - voted) * [-1, -1, 1, 1] > 1) & (box_area(own) > 0)[:, None], own, voted)

    def sketches(self, skeleton: Skeleton | None, tolerance_px: float) -> Iterator[Sketch]:
        return (Sketch(rings_of(patch, tolerance_px), tinted=patch) for patch in self.patches())

    def _counts(self) -> NDArray[np.object_]:
        if not isinstance(self.held, Grids):
            return self.held
        return np.array([counts_of(edges, self.size_hw) for edges in self.held.edges(self.size_hw)], object)


def _region(box: NDArray[Any], left: int, top: int) -> tuple[slice, slice]:
    """The rows and columns of a box, in an array that starts at `left` and `top`."""
    x1, y1, x2, y2 = (box - [left, top, left, top]).tolist()
    return slice(y1, max(y1, y2)), slice(x1, max(x1, x2))


def _text_of(mask: Mapping[str, Any]) -> str:
    counts = mask["counts"]
    if isinstance(counts, bytes):
        return counts.decode()
    return counts if isinstance(counts, str) else hotcoco.mask.rle_to_string(dict(mask))


def _moved(patch: Patch, scale_xy: Pair, shift_xy: Pair, size_hw: tuple[int, int]) -> Patch:
    """Each new pixel takes the old one under its centre."""
    top, rows = _sources(patch.region[0], scale_xy[1], shift_xy[1], size_hw[0])
    left, columns = _sources(patch.region[1], scale_xy[0], shift_xy[0], size_hw[1])
    return Patch(left, top, patch.pixels[rows][:, columns])


def _sources(span: slice, scale: float, shift: float, side: int) -> tuple[int, NDArray[np.intp]]:
    """Along one axis: the first new pixel that `span` covers, and the index in `span` of each that it covers."""
    start, stop = np.ceil(np.array([span.start, span.stop]) * scale + shift - 0.5).clip(0, side).astype(int)
    old = np.floor((np.arange(start, stop) + 0.5 - shift) / scale).astype(np.intp)
    return int(start), old.clip(span.start, span.stop - 1) - span.start
