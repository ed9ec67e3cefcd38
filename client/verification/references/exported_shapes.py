"""The shapes in an Ultralytics export's rows, in plain NumPy. It shares no arithmetic with the server's side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes
from dalidet.client.verification.references.reference import Framed, keypoints_of
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes
from dalidet.tasks.gaussians import distance_at, distance_between, gaussian_of
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes
from dalidet.tasks.run_lengths import Patch

Array = NDArray[Any]


def shapes_of(file: OnnxFile, arrays: Mapping[str, Array], rows: Array, boxes: Boxes, framed: Framed) -> Shapes:
    """Of these `rows` of the first image, whose `boxes` are in the original picture already."""
    if (task := file.task).name == "boxes":
        return NO_SHAPES
    every_rows_extras, *prototypes = (arrays[name][0] for name in task.outputs)
    extras = every_rows_extras[rows]
    if task.name == "masks":
        logits = (np.tensordot(weights, prototypes[0], 1) for weights in extras)
        return Masks.from_patches((_patch(*one, framed) for one in zip(logits, boxes, strict=True)), framed.original_hw)
    if task.name == "oriented":
        return OrientedBoxes(extras).moved(*framed.way_back, framed.original_hw)
    assert task.skeleton
    on_canvas = keypoints_of(extras.reshape(len(rows), task.skeleton.points, task.extras // task.skeleton.points))
    return on_canvas.moved(*framed.way_back, framed.original_hw)


def suppress_rotated(boxes: Array, classes: Array, order: Array, iou: float, limit: int) -> Array:
    """As in Ultralytics, a box that is dropped still drops the worse ones that it overlaps."""
    x, y, width, height, angle = boxes[order].T
    gaussians, classes = np.array(gaussian_of(x, y, width, height, np.cos(angle), np.sin(angle))), classes[order]
    kept: list[int] = []
    for rank, row in enumerate(order):
        if len(kept) == limit:
            break
        better = gaussians[:, :rank][:, classes[:rank] == classes[rank]]
        if not (distance_between(list(gaussians[:, rank]), list(better), np.log) < distance_at(iou)).any():
            kept.append(row)
    return np.array(kept, int)


def _patch(logits: Array, box: Boxes, framed: Framed) -> Patch:
    """The logits, read bilinearly at the centre of each pixel in the box."""
    (left, top, right, bottom), (scale_xy, shift_xy) = np.ceil(box).astype(int).tolist(), framed.way_back
    strides_xy = np.divide(framed.pixels.shape[:0:-1], logits.shape[::-1])
    for axis, pixels in ((1, np.arange(top, bottom)), (0, np.arange(left, right))):
        at = ((pixels + 0.5 - shift_xy[axis]) / scale_xy[axis] / strides_xy[axis] - 0.5).clip(0, len(logits) - 1)
        below, share = at.astype(int), (at % 1).astype(np.float32)[:, None]
        logits = (logits[below] * (1 - share) + logits[np.minimum(below + 1, len(logits) - 1)] * share).T
    return Patch(left, top, logits > 0)
