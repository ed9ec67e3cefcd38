"""YOLOX: a row for each cell of its grids. Unless the export decodes them, boxes are offsets and logarithms."""

import math
from collections.abc import Mapping

import numpy as np

from dalidet.pipelines.models.onnx.heads import Array, Candidates, Head, Readout, yolo
from dalidet.pipelines.models.onnx.writer import END, FLOAT, Value, Writer

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


def _cells(outputs: Readout) -> Array | None:
    """(n, 3): each row's column, line and stride, if the output has as many rows as a YOLOX has cells."""
    for strides in _STRIDES:
        grids = [(*(math.ceil(side / stride) for side in outputs.canvas_hw), stride) for stride in strides]
        if sum(height * width for height, width, _ in grids) == outputs.shapes[outputs.main][1]:
            cells = [(x, y, stride) for height, width, stride in grids for y in range(height) for x in range(width)]
            return np.array(cells, np.float32)
    return None


def _is_undecoded(outputs: Readout) -> bool:
    """Decoded centres spread over the canvas; offsets stay near their cell."""
    centres = outputs.arrays[outputs.main][..., :2]
    return bool(np.median(np.abs(centres)) < min(outputs.canvas_hw) / 8)


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    rows, cells = op("Cast", values[outputs.main], to=FLOAT), _cells(outputs)
    assert cells is not None
    if _is_undecoded(outputs):
        centres = op("Mul", op("Add", op.cut(rows, 0, 2, axis=2), cells[:, :2]), cells[:, 2:])
        sizes = op("Mul", op("Exp", op.cut(rows, 2, 4, axis=2)), cells[:, 2:])
        rows = op("Concat", centres, sizes, op.cut(rows, 4, END, axis=2), axis=2)
    return yolo.write_rows(op, outputs, rows, len(cells), objectness=True)


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    rows, cells = arrays[outputs.main][0], _cells(outputs)
    assert cells is not None
    if _is_undecoded(outputs):
        boxes = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) * cells[:, 2:]
        rows = np.hstack([boxes, rows[:, 4:]])
    return yolo.compute_rows(outputs, rows, objectness=True)


HEAD = Head(
    takes=lambda outputs: f"[{outputs.batch}, cells, {5 + outputs.classes}], for BGR from 0 to 255",
    fits=lambda outputs: outputs.columns == 5 + outputs.classes and _cells(outputs) is not None,
    write=_write,
    compute=_compute,
    box_format="cxcywh",
    needs_nms=True,
    recognises=_is_undecoded,
    preprocessing={
        "resize": "letterbox",
        "rounding": "down",
        "pad_level": 114,
        "antialias": False,
        "channels": "bgr",
        "std": (1 / 255,) * 3,
    },
)
