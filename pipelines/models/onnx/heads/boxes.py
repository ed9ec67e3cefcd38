"""Three outputs, of boxes, scores and classes, and perhaps a count. The recipe names them."""

from collections.abc import Mapping

import numpy as np

from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Array, Candidates, Head, Readout
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer


def _fits(outputs: Readout) -> bool:
    """Only where the recipe asks for this head; an output that does not fit then raises `InputError`."""
    settings, batch = outputs.settings, outputs.batch
    if settings.head != "boxes":
        return False
    boxes = outputs.shape("boxes", settings.boxes)
    has_batch_axis = len(boxes) == 3 and boxes[0] == batch
    if boxes[-1:] != (4,) or not (has_batch_axis or (len(boxes) == 2 and batch == 1)):
        raise InputError(f"the output {settings.boxes} has shape {list(boxes)}; boxes must be [{batch}, n, 4]")
    for key, name in (("scores", settings.scores), ("classes", settings.classes)):
        if (shape := outputs.shape(key, name)) != boxes[:-1]:
            raise InputError(f"the output {name} has shape {list(shape)}; {key} must be {list(boxes[:-1])}")
    if settings.count and np.prod(shape := outputs.shape("count", settings.count)) != batch:
        raise InputError(f"the output {settings.count} has shape {list(shape)}; count must be [{batch}]")
    return True


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    settings = outputs.settings
    boxes, scores, classes = (
        op("Cast", values[name], to=FLOAT) for name in (settings.boxes, settings.scores, settings.classes)
    )
    if len(outputs.shapes[settings.boxes]) == 2:  # one image's rows, perhaps none: add an empty one first
        boxes = op("Reshape", op("Pad", boxes, [0, 0, 1, 0]), [1, -1, 4])
        scores, classes = (op("Reshape", op("Pad", rows, [0, 1]), [1, -1]) for rows in (scores, classes))
    if settings.count:
        rank = op("Range", 0, op.pick(op("Shape", scores), 1, axis=0), 1)
        count = op("Reshape", op("Cast", values[settings.count], to=INT64), [-1, 1])
        scores = op("Where", op("Less", rank, count), scores, 0.0)
    return Candidates(boxes, scores, classes)


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    settings = outputs.settings
    columns = [arrays[name] for name in (settings.boxes, settings.scores, settings.classes)]
    if len(outputs.shapes[settings.boxes]) == 3:
        columns = [rows[0] for rows in columns]
    count = int(arrays[settings.count].flat[0]) if settings.count else None
    boxes, scores, classes = (rows[:count] for rows in columns)
    return Candidates(boxes, scores, classes)


HEAD = Head(
    takes=lambda _: "three outputs",
    fits=_fits,
    write=_write,
    compute=_compute,
    rows_may_vary=True,
    settle=lambda _: {},
)
