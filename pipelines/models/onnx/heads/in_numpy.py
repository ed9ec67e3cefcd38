"""Reads a file's outputs in NumPy, for the build's checks and for verify. `in_graph` does the same for the server."""

import math
from collections.abc import Mapping

import numpy as np

from dalidet.pipelines.models.onnx.heads import Array, Candidates, Layout, Place


def table_of(array: Array, *, has_batch_axis: bool, transposed: bool = False) -> Array:
    """(rows, columns) of the first image."""
    own = array[0] if has_batch_axis else array
    if own.ndim == 1:
        return own[:, None]
    own = np.moveaxis(own, 0, -1) if transposed else own
    return np.asarray(own.reshape(math.prod(own.shape[:-1]), own.shape[-1]))


def values_at(place: Place, layout: Layout, arrays: Mapping[str, Array]) -> Array:
    tables = [
        table_of(arrays[output], has_batch_axis=layout.has_batch_axis, transposed=transposed)[:, start:stop]
        for output, start, stop, transposed in place
    ]
    return np.concatenate(tables)


def compute_candidates(layout: Layout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    """Those of the first image."""
    with np.errstate(all="ignore"):
        boxes, scores = _boxes(layout, arrays), _scores(layout, arrays)
    if layout.classes:
        count = int(arrays[layout.count].flat[0]) if layout.count else None
        return Candidates(boxes[:count], scores[:count, 0], values_at(layout.classes, layout, arrays)[:count, 0])
    columns, ids = np.array(layout.class_ids).T
    by_class = scores[:, columns]
    if not layout.pairs:
        return Candidates(boxes, by_class.max(axis=1), ids[by_class.argmax(axis=1)])
    rows, best = np.unravel_index(np.argsort(-by_class, axis=None, kind="stable")[: layout.pairs], by_class.shape)
    return Candidates(boxes[rows], by_class[rows, best], ids[best], rows)


def _boxes(layout: Layout, arrays: Mapping[str, Array]) -> Array:
    values, points, strides = values_at(layout.boxes, layout, arrays), layout.cells[:, :2], layout.cells[:, 2:]
    if layout.coding == "offsets":
        return np.asarray(np.hstack([values[:, :2] + points, np.exp(values[:, 2:])]) * strides)
    if layout.coding == "distributions":
        bins = _softmax(values.reshape(len(values), 4, -1))
        distances = bins @ np.arange(bins.shape[2], dtype=np.float32)
        return np.asarray(np.hstack([points - distances[:, :2], points + distances[:, 2:]]) * strides)
    return values


def _scores(layout: Layout, arrays: Mapping[str, Array]) -> Array:
    scores = values_at(layout.scores, layout, arrays)
    if layout.activation:
        scores = _sigmoid(scores) if layout.activation == "sigmoid" else _softmax(scores)
    if layout.objectness:
        objectness = values_at(layout.objectness, layout, arrays)
        scores = scores * (_sigmoid(objectness) if layout.activation else objectness)
    return scores


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(logits - np.logaddexp(0, logits)))


def _softmax(logits: Array) -> Array:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=-1)[..., None]))
