"""A data set's masks, keypoints and oriented boxes, as the members of its packed samples."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.data.datasets.dataset import Box, Dataset, RowRuns
from dalidet.data.datasets.frames import LabelFrame
from dalidet.data.shards.shapes import member_of
from dalidet.errors import InputError
from dalidet.tasks.keypoints import AREA_PER_BOX
from dalidet.tasks.run_lengths import Patch, decode, encode

Shape = tuple[Any, float | None]  # as it is stored, and its area; either may be None
Upright = Callable[[Box, LabelFrame, NDArray[np.float64]], Shape]  # it also gets the upright box


class ShapePacker:
    """Every sample gets a member for each task that any object of the data set has a shape for."""

    def __init__(self, dataset: Dataset) -> None:
        boxes = [box for picture in dataset.pictures for box in picture.boxes]
        masks = [box for box in boxes if box.mask]
        points = max((len(box.keypoints) // 3 for box in boxes if isinstance(box.keypoints, list)), default=0)
        self._tasks: dict[str, tuple[Upright, dict[str, Any]]] = {}
        if masks:
            self._tasks["masks"] = _mask, {}
        if points:
            sigmas = {"sigmas": _checked(dataset.sigmas, points)} if dataset.sigmas else {}
            self._tasks["keypoints"] = functools.partial(_keypoints, points=points), {"points": points, **sigmas}
        elif dataset.sigmas:
            dataset.doubts.append("the labels have no keypoints, so the sigmas are not used")
        # YOLO writes an oriented box just as it writes a mask with four corners.
        if any(box.turned for box in boxes) or (masks and all(map(_four_corners, masks))):
            self._tasks["oriented"] = _oriented, {}

    def members(
        self, boxes: Sequence[Box], upright_xyxy: NDArray[np.float64], frame: LabelFrame, faults: list[str]
    ) -> Iterator[tuple[str, bytes]]:
        """An object whose shape cannot be read keeps its box, and the cause is added to `faults`."""
        for task, (upright, facts) in self._tasks.items():
            shapes, areas = [], []
            for box, xyxy in zip(boxes, upright_xyxy, strict=True):
                try:
                    shape, area = upright(box, frame, xyxy)
                except (ValueError, TypeError, KeyError, OverflowError) as error:
                    faults.append(str(error) if str(error).startswith("its ") else "its shape is not in COCO's form")
                    shape, area = upright(Box(box.xyxy, box.category_id), frame, xyxy)
                shapes.append(shape)
                areas.append(box.area or area)
            labels = {"task": task, **facts, "shapes": shapes, "areas": areas}
            yield member_of(task), json.dumps(labels, separators=(",", ":")).encode()


def _checked(sigmas: Sequence[Any], points: int) -> list[float]:
    try:
        values = np.array(sigmas, float).ravel()
    except (ValueError, TypeError):
        values = np.zeros(0)
    if len(values) != points or not (np.isfinite(values) & (values > 0)).all():
        given = ", ".join(map(str, sigmas))
        raise InputError(f"the labels have {points} keypoints and need a positive sigma for each, not {given:.200}")
    return list(values.tolist())


def _mask(box: Box, frame: LabelFrame, xyxy: NDArray[np.float64]) -> Shape:
    size_hw = frame.size_hw
    if isinstance(box.mask, RowRuns | dict):
        patch = _patch_of(box.mask, frame.labelled_hw)
        return {"size": size_hw, "counts": encode(frame.patch(patch), size_hw)}, int(patch.pixels.sum())
    polygons = [_flat(frame.points(_pairs(one))) for one in _polygons(box.mask)]
    if not polygons:
        return None, _area(xyxy)
    return polygons, box.area or hotcoco.mask.area(hotcoco.mask.merge(hotcoco.mask.frPyObjects(polygons, *size_hw)))


def _polygons(mask: Any) -> list[Any]:
    """Those with three corners or more. Some tools leave out the list around a single one."""
    if mask and not isinstance(mask, list):
        raise TypeError(mask)
    several = [mask] if mask and not isinstance(mask[0], list) else mask or []
    return [one for one in several if len(one) >= 6]


def _patch_of(mask: RowRuns | dict[str, Any], size_hw: tuple[int, int]) -> Patch:
    if isinstance(mask, RowRuns):
        (left, top, width, height), runs = mask.box_xywh, mask.runs
        if min(left, top, width, height, *runs) < 0 or left + width > size_hw[1] + 1 or top + height > size_hw[0] + 1:
            raise ValueError("its mask reaches outside the picture")
        if sum(runs) != width * height:
            raise ValueError("its run lengths do not fill its box")
        pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return Patch(left, top, pixels[: size_hw[0] - top, : size_hw[1] - left])
    if tuple(mask["size"]) != size_hw:
        raise ValueError("its run lengths are for a picture of another size")
    counts = mask["counts"] if isinstance(mask["counts"], str) else hotcoco.mask.rle_to_string(mask)
    hotcoco.mask.rle_from_string(counts, *size_hw)  # raises unless they fit the picture
    return decode(counts or "0", size_hw[0])


def _keypoints(box: Box, frame: LabelFrame, xyxy: NDArray[np.float64], *, points: int) -> Shape:
    """A class with fewer `points` than another has the rest unlabelled."""
    area, given = AREA_PER_BOX * _area(xyxy), np.array(box.keypoints or [], float)
    if given.ndim != 1 or len(given) % 3:
        raise ValueError("its keypoints are not an x, a y and a visibility for each")
    given, rows = given.reshape(-1, 3), np.zeros((points, 3))
    labelled = np.flatnonzero(given[:, 2] > 0)
    rows[labelled] = np.column_stack([frame.points(given[labelled, :2]), np.ceil(given[labelled, 2]).clip(max=2)])
    return _flat(rows) if len(labelled) else None, area


def _oriented(box: Box, frame: LabelFrame, xyxy: NDArray[np.float64]) -> Shape:
    """An object that is not turned has the corners of its box."""
    given = box.turned or _four_corners(box)
    corners = frame.points(_pairs(given)) if given else xyxy[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    (x, y), (other_x, other_y) = corners[2] - corners[0], corners[3] - corners[1]
    return _flat(corners), abs(x * other_y - y * other_x) / 2


def _four_corners(box: Box) -> Any:
    """Its mask's, if that is one polygon with four."""
    is_one = isinstance(box.mask, list) and len(box.mask) == 1 and isinstance(box.mask[0], list)
    return box.mask[0] if is_one and len(box.mask[0]) == 8 else None


def _pairs(values: Any) -> NDArray[np.float64]:
    numbers = np.array(values, float)
    if numbers.ndim != 1 or len(numbers) % 2:
        raise ValueError("its points are not pairs of numbers")
    return numbers.reshape(-1, 2)


def _flat(values: NDArray[np.float64]) -> list[float]:
    return list(values.round(4).ravel().tolist())


def _area(xyxy: NDArray[np.float64]) -> float:
    return float((xyxy[2:] - xyxy[:2]).prod())
