"""Ultralytics' RT-DETR: normalised centre boxes with a score and a class or, in older exports, a score for each."""

from collections.abc import Mapping

from dalidet.pipelines.models.onnx.heads import Array, Candidates, Head, Readout, yolo, yolo_end_to_end
from dalidet.pipelines.models.onnx.writer import FLOAT, Value, Writer


def _fits(outputs: Readout) -> bool:
    """Its shapes are also YOLO's, so the file or the recipe has to name it."""
    is_named = "rt_detr" in (outputs.settings.head, outputs.metadata.head)
    return is_named and outputs.columns in (6, 4 + outputs.classes)


def has_class_ids(outputs: Readout) -> bool:
    """With two classes, only the values tell the two forms apart."""
    return outputs.columns == 6 and not (outputs.arrays[outputs.main][..., 5] % 1 > 0).any()


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    if has_class_ids(outputs):
        return yolo_end_to_end.HEAD.write(op, outputs, values)
    rows = op("Cast", values[outputs.main], to=FLOAT)
    return yolo.write_rows(op, outputs, rows, outputs.shapes[outputs.main][1], objectness=False)


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    if has_class_ids(outputs):
        return yolo_end_to_end.HEAD.compute(outputs, arrays)
    return yolo.compute_rows(outputs, arrays[outputs.main][0], objectness=False)


HEAD = Head(
    takes=lambda outputs: f"[{outputs.batch}, n, 6] or [{outputs.batch}, n, {4 + outputs.classes}]",
    fits=_fits,
    write=_write,
    compute=_compute,
    box_format="cxcywh_normalised",
    preprocessing={"resize": "stretch", "antialias": False},
)
