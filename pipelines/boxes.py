"""DALI pieces that turn a `.npy` file into padded targets.

Rows are padded before any arithmetic: DALI's operators return wrong shapes when a whole batch has no boxes.
"""

from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dalidet.card import LabelFormat
from dalidet.pipelines.geometry import select

PADDING = -1.0


def decode_rows(encoded: DataNode, max_boxes: int) -> DataNode:
    """A float32 (n, 5) `.npy` file to (max_boxes, 5) rows. Admission has refused more rows than that."""
    rows = fn.decoders.numpy(encoded, dtype=types.FLOAT)
    return fn.pad(rows, axes=[0], shape=[max_boxes], fill_value=PADDING)


def to_pixel_corners(rows: DataNode, size_hw: DataNode, label_format: LabelFormat) -> DataNode:
    """The boxes of `rows` as (M, 4) `x1, y1, x2, y2` pixels, clipped to the image."""
    layout, _, normalised = label_format.partition("_")
    boxes = rows[:, :4]
    if layout != "xyxy":
        point, extent = rows[:, :2], rows[:, 2:4]
        corner = point - extent / 2 if layout == "cxcywh" else point
        boxes = fn.cat(corner, corner + extent, axis=1)
    bounds = _twice(fn.cast(size_hw, dtype=types.FLOAT)[::-1])
    return math.clamp(boxes * bounds if normalised else boxes, 0.0, bounds)


def onto_canvas(boxes_xyxy: DataNode, geometry: DataNode) -> DataNode:
    return boxes_xyxy * _twice(geometry[2:4]) + _twice(geometry[4:6])


def targets_and_count(boxes_xyxy: DataNode, rows: DataNode) -> tuple[DataNode, DataNode]:
    """(M, 5) targets with their padding restored, and the (1,) number of real rows."""
    classes = rows[:, 4:]
    real = classes >= 0
    targets = select(real, fn.cat(boxes_xyxy, classes, axis=1), PADDING)
    return targets, fn.reductions.sum(fn.cast(real, dtype=types.INT32), axes=[0], dtype=types.INT32)


def _twice(xy: DataNode) -> DataNode:
    return fn.cat(xy, xy)
