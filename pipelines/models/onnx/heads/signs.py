"""What a file's names, shapes, operators and first answers show about the program that wrote it."""

import re
from collections.abc import Callable

import numpy as np

from dalidet.pipelines.models.onnx.heads import Array, Layout, Readout
from dalidet.pipelines.models.onnx.heads.grids import cell_count, strides_of
from dalidet.pipelines.models.onnx.heads.in_numpy import values_at

Sign = Callable[[Readout, Layout], bool]

_MOST_QUERIES = 1000  # DINO has 900
_ULTRAFACE_PRIORS = {8: 3, 16: 2, 32: 2, 64: 3}  # in each cell, by stride


def always(outputs: Readout, layout: Layout) -> bool:
    return True


def all_of(*signs: Sign) -> Sign:
    return lambda outputs, layout: all(sign(outputs, layout) for sign in signs)


def boxes_named(pattern: str) -> Sign:
    return lambda _, layout: bool(re.fullmatch(pattern, layout.boxes[0].output))


def has_input(name: str) -> Sign:
    return lambda outputs, _: name in (outputs.inputs.image, *outputs.inputs.further)


def has_cells(outputs: Readout, layout: Layout) -> bool:
    """Whether it has one row for each cell of a pyramid of feature maps."""
    return len(strides_of(layout.rows, outputs.canvas_hw)) > 1


def is_dense(outputs: Readout, layout: Layout) -> bool:
    return layout.rows > _MOST_QUERIES or has_cells(outputs, layout)


def has_queries(outputs: Readout, layout: Layout) -> bool:
    """Whether it is a transformer with a few hundred rows, which has learned to give each object one."""
    has_attention = {"MatMul", "Softmax"} <= outputs.operators or any("Attention" in one for one in outputs.operators)
    return has_attention and not is_dense(outputs, layout)


def has_nms(outputs: Readout) -> bool:
    """Ultralytics writes the NMS of oriented boxes with plain operators, so only its metadata shows that one."""
    return outputs.metadata.has_nms or any("NonMaxSuppression" in one or "NMS" in one for one in outputs.operators)


def has_offsets(outputs: Readout, layout: Layout) -> bool:
    """Decoded centres spread over the canvas; offsets stay near their cell."""
    centres = values_at(layout.boxes, layout, outputs.arrays)[:, :2]
    return bool(np.median(np.abs(centres)) < min(outputs.canvas_hw) / 8)


def has_objectness_of_1(outputs: Readout, layout: Layout) -> bool:
    return bool(layout.objectness and (values_at(layout.objectness, layout, outputs.arrays) == 1).all())


def has_ultraface_priors(outputs: Readout, layout: Layout) -> bool:
    return layout.rows == sum(each * cell_count(outputs.canvas_hw, step) for step, each in _ULTRAFACE_PRIORS.items())


def are_probabilities(scores: Array) -> bool:
    return bool(scores.size and scores.min() >= 0 and scores.max() <= 1.01)


def background_column(scores: Array) -> int | None:
    """The first or last column of a softmax, if it means 'no object'. Most rows find nothing, so it mostly wins."""
    if scores.shape[1] < 2 or not len(scores):
        return None
    if are_probabilities(scores) and not np.allclose(scores.sum(axis=1), 1, atol=0.02):
        return None
    wins = {column: (scores.argmax(axis=1) == column) & (scores[:, column] > 0) for column in (0, scores.shape[1] - 1)}
    return next((column for column, rows in wins.items() if rows.mean() > 0.5), None)


def has_background(outputs: Readout, layout: Layout) -> bool:
    """Whether its scores have a column for 'no object'. Of logits, only one that has no name is taken for that."""
    scores = values_at(layout.scores, layout, outputs.arrays)
    has_spare = layout.score_columns > outputs.classes
    return (has_spare or are_probabilities(scores)) and background_column(scores) is not None
