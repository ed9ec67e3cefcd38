"""Reads a file's outputs with ONNX nodes, which every engine then runs. Each value has a batch axis."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dalidet.boxes import layout_of
from dalidet.pipelines.models.onnx.heads import Candidates, Layout, Part, Place
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer


class Output(NamedTuple):
    value: Value
    shape: tuple[int, ...]  # in one run; the batch and the rows may vary


def write_candidates(op: Writer, layout: Layout, outputs: Mapping[str, Output]) -> Candidates[Value]:
    boxes, scores = _decoded(op, layout, _values_at(op, layout.boxes, layout, outputs)), _scores(op, layout, outputs)
    if not layout.classes:
        return _with_classes(op, layout, boxes, scores)
    scores, classes = (op.pick(rows, 0, axis=2) for rows in (scores, _values_at(op, layout.classes, layout, outputs)))
    if layout.count:
        rank = op("Range", 0, op.pick(op("Shape", scores), 1, axis=0), 1)
        count = op("Reshape", op("Cast", outputs[layout.count].value, to=INT64), [-1, 1])
        scores = op("Where", op("Less", rank, count), scores, 0.0)
    return Candidates(boxes, scores, classes)


def write_corners(op: Writer, layout: Layout, boxes: Value, canvas_hw: tuple[int, int]) -> Value:
    order, normalised = layout_of(layout.box_format)
    if order == "yxyx":
        boxes = op.pick(boxes, [1, 0, 3, 2], axis=2)
    elif order != "xyxy":
        point, extent = op.pick(boxes, [0, 1, 0, 1], axis=2), op.pick(boxes, [2, 3, 2, 3], axis=2)
        shares = [-0.5, -0.5, 0.5, 0.5] if order == "cxcywh" else [0.0, 0.0, 1.0, 1.0]
        boxes = op("Add", point, op("Mul", extent, shares))
    return op("Mul", boxes, np.array(canvas_hw[::-1] * 2, np.float32)) if normalised else boxes


def _values_at(op: Writer, place: Place, layout: Layout, outputs: Mapping[str, Output]) -> Value:
    tables = [_columns(op, part, outputs[part.output], has_batch_axis=layout.has_batch_axis) for part in place]
    return op("Concat", *tables, axis=1) if len(tables) > 1 else tables[0]


def _columns(op: Writer, part: Part, output: Output, *, has_batch_axis: bool) -> Value:
    """(B, rows, columns) in float32."""
    table, rank = op("Cast", output.value, to=FLOAT), len(output.shape)
    width = output.shape[1 if part.transposed else -1] if rank > 1 + has_batch_axis else 1
    if not has_batch_axis:  # one image's rows, perhaps none: add an empty one first
        table = op("Reshape", op("Pad", table, [0, 0, 1, 0] if rank == 2 else [0, 1]), [1, -1, width])
    elif part.transposed:
        table = op("Transpose", table if rank == 3 else op("Reshape", table, [0, 0, -1]), perm=[0, 2, 1])
    elif rank != 3:
        table = op("Reshape", table, [0, 0, 1] if rank == 2 else [0, -1, width])
    return table if part.stop - part.start == width else op.cut(table, part.start, part.stop, axis=2)


def _decoded(op: Writer, layout: Layout, values: Value) -> Value:
    points, strides = layout.cells[:, :2], layout.cells[:, 2:]
    if layout.coding == "offsets":
        centres, sizes = op("Add", op.cut(values, 0, 2, axis=2), points), op("Exp", op.cut(values, 2, 4, axis=2))
        return op("Mul", op("Concat", centres, sizes, axis=2), strides)
    if layout.coding == "distributions":
        bins = (layout.boxes[0].stop - layout.boxes[0].start) // 4
        shares = op("Softmax", op("Reshape", values, [0, 0, 4, bins]), axis=3)
        distances = op("Reshape", op("MatMul", shares, np.arange(bins, dtype=np.float32)[:, None]), [0, 0, 4])
        return op("Mul", op("Add", op("Mul", distances, [-1.0, -1.0, 1.0, 1.0]), np.tile(points, 2)), strides)
    return values


def _scores(op: Writer, layout: Layout, outputs: Mapping[str, Output]) -> Value:
    scores = _values_at(op, layout.scores, layout, outputs)
    if layout.activation:
        scores = op("Sigmoid", scores) if layout.activation == "sigmoid" else op("Softmax", scores, axis=2)
    if layout.objectness:
        objectness = _values_at(op, layout.objectness, layout, outputs)
        scores = op("Mul", op("Sigmoid", objectness) if layout.activation else objectness, scores)
    return scores


def _with_classes(op: Writer, layout: Layout, boxes: Value, by_class: Value) -> Candidates[Value]:
    """From a score for each class to candidates with one class each."""
    columns, ids = map(list, zip(*layout.class_ids, strict=True))
    if len(columns) < layout.score_columns:
        by_class = op.pick(by_class, columns, axis=2)
    if layout.pairs:
        flat = op("Reshape", by_class, [0, -1])
        best = op.top_indices(flat, min(layout.pairs, layout.rows * len(ids)))
        origins, indices = op("Div", best, len(ids)), op("Mod", best, len(ids))
        boxes, scores = op.rows_at(boxes, origins, [4]), op.rows_at(flat, best)
    else:
        best = op("ArgMax", by_class, axis=2)
        origins, indices = None, op("Reshape", best, [0, 0])
        scores = op("Reshape", op("GatherElements", by_class, best, axis=2), [0, 0])
    if ids == list(range(len(ids))):
        return Candidates(boxes, scores, op("Cast", indices, to=FLOAT), origins)
    return Candidates(boxes, scores, op("Gather", np.array(ids, np.float32), indices), origins)
