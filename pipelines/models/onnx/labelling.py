"""From boxes with a score for each class to candidates with one class each, in ONNX nodes and in NumPy."""

import numpy as np

from dalidet.pipelines.models.onnx.heads import Array, Candidates
from dalidet.pipelines.models.onnx.writer import FLOAT, Value, Writer

VAL_PAIRS = 30_000  # that Ultralytics' `val` gives to NMS


def write_labels(op: Writer, boxes: Value, by_class: Value, shape: tuple[int, int], pairs: int) -> Candidates[Value]:
    """The best `pairs` of a box and a class or, for 0, each box under its best class. `shape` is (boxes, classes)."""
    if not pairs:
        best = op("ArgMax", by_class, axis=2)
        scores = op("Reshape", op("GatherElements", by_class, best, axis=2), [0, 0])
        return Candidates(boxes, scores, op("Cast", op("Reshape", best, [0, 0]), to=FLOAT))
    flat = op("Reshape", by_class, [0, -1])
    best = op.top_indices(flat, min(pairs, shape[0] * shape[1]))
    classes = op("Cast", op("Mod", best, shape[1]), to=FLOAT)
    origins = op("Div", best, shape[1])
    return Candidates(op.rows_at(boxes, origins, [4]), op.rows_at(flat, best), classes, origins, shape[0])


def compute_labels(boxes: Array, by_class: Array, pairs: int) -> Candidates[Array]:
    if not pairs:
        return Candidates(boxes, by_class.max(axis=1), by_class.argmax(axis=1))
    rows, classes = np.unravel_index(np.argsort(-by_class, axis=None, kind="stable")[:pairs], by_class.shape)
    return Candidates(boxes[rows], by_class[rows, classes], classes, rows, len(boxes))
