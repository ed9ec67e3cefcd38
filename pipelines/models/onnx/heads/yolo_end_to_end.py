"""YOLO with its boxes chosen already: rows of corners, score and class."""

from collections.abc import Mapping

import numpy as np

from dalidet.pipelines.models.onnx.heads import ULTRALYTICS, Array, Candidates, Head, Readout
from dalidet.pipelines.models.onnx.writer import FLOAT, Value, Writer


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    rows = op("Cast", values[outputs.main], to=FLOAT)
    return Candidates(op.cut(rows, 0, 4, axis=2), op.pick(rows, 4, axis=2), op.pick(rows, 5, axis=2))


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    boxes, scores, classes = np.split(arrays[outputs.main][0], [4, 5], axis=1)
    return Candidates(boxes, scores.ravel(), classes.ravel())


HEAD = Head(
    takes=lambda outputs: f"[{outputs.batch}, n, 6]",
    fits=lambda outputs: outputs.columns == 6,
    write=_write,
    compute=_compute,
    box_format="xyxy",
    preprocessing=ULTRALYTICS,
)
