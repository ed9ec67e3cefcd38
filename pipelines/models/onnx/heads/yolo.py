"""YOLO before NMS: a centre box and a score for each class; up to YOLOv7, also an objectness."""

from collections.abc import Mapping

import numpy as np

from dalidet.pipelines.models.onnx.heads import ULTRALYTICS, Array, Candidates, Head, Readout
from dalidet.pipelines.models.onnx.labelling import VAL_PAIRS, compute_labels, write_labels
from dalidet.pipelines.models.onnx.writer import END, FLOAT, Value, Writer


def _fits(outputs: Readout) -> bool:
    return outputs.columns is not None and (_in_columns(outputs) or outputs.columns == 5 + outputs.classes)


def _in_columns(outputs: Readout) -> bool:
    """Whether each candidate is a column, with no objectness."""
    return outputs.shapes[outputs.main][1] == 4 + outputs.classes


def _is_yolov6(outputs: Readout) -> bool:
    """It has YOLOX's grid, and a 1 in place of the objectness."""
    return not _in_columns(outputs) and bool((outputs.arrays[outputs.main][..., 4] == 1).all())


def _doubt(outputs: Readout) -> str | None:
    if _in_columns(outputs):
        return None
    fifth = outputs.arrays[outputs.main][..., 4]
    is_ranked = fifth.shape[1] >= 20 and (np.diff(fifth) <= 0).all() and (np.ptp(fifth) > 0 or not fifth.any())
    return "its rows are already ranked, with more than a box, a score and a class, as OBB's are" if is_ranked else None


def write_rows(op: Writer, outputs: Readout, rows: Value, count: int, *, objectness: bool) -> Candidates[Value]:
    by_class = op.cut(rows, 4 + objectness, END, axis=2)
    if objectness:
        by_class = op("Mul", op.cut(rows, 4, 5, axis=2), by_class)
    pairs = VAL_PAIRS * outputs.settings.val
    return write_labels(op, op.cut(rows, 0, 4, axis=2), by_class, (count, outputs.classes), pairs)


def compute_rows(outputs: Readout, rows: Array, *, objectness: bool) -> Candidates[Array]:
    by_class = rows[:, 4:5] * rows[:, 5:] if objectness else rows[:, 4:]
    return compute_labels(rows[:, :4], by_class, VAL_PAIRS * outputs.settings.val)


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    rows, shape = op("Cast", values[outputs.main], to=FLOAT), outputs.shapes[outputs.main]
    if _in_columns(outputs):
        return write_rows(op, outputs, op("Transpose", rows, perm=[0, 2, 1]), shape[2], objectness=False)
    return write_rows(op, outputs, rows, shape[1], objectness=True)


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    rows, in_columns = arrays[outputs.main][0], _in_columns(outputs)
    return compute_rows(outputs, rows.T if in_columns else rows, objectness=not in_columns)


HEAD = Head(
    takes=lambda outputs: (
        f"[{outputs.batch}, {4 + outputs.classes}, n] or [{outputs.batch}, n, {5 + outputs.classes}], "
        "for RGB from 0 to 1"
    ),
    fits=_fits,
    write=_write,
    compute=_compute,
    box_format="cxcywh",
    needs_nms=True,
    recognises=_is_yolov6,
    doubt=_doubt,
    preprocessing=ULTRALYTICS,
)
