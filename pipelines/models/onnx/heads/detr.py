"""Two outputs, as RF-DETR exports them: for each query, a logit for each class and a normalised centre box."""

from collections.abc import Mapping

import numpy as np

from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Array, Candidates, Head, Readout
from dalidet.pipelines.models.onnx.labelling import compute_labels, write_labels
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer

_RF_DETR = ("dets", "labels")


def _tensors(outputs: Readout) -> tuple[str, str] | None:
    """The names of the boxes and of the logits. With four logits, shapes cannot tell them apart."""
    shapes = {name: shape for name, shape in outputs.shapes.items() if len(shape) == 3 and shape[0] == outputs.batch}
    pairs = [
        (boxes, logits)
        for boxes, shape in shapes.items()
        for logits in shapes
        if boxes != logits and shape == (*shapes[logits][:2], 4)
    ]
    given = (outputs.settings.boxes, outputs.settings.scores)
    usual = (given, _RF_DETR, ("pred_boxes", "logits"), ("pred_boxes", "pred_logits"), ("boxes", "logits"))
    return next((pair for pair in usual if pair in pairs), pairs[0] if len(pairs) == 1 else None)


def _fits(outputs: Readout) -> bool:
    is_all = len(outputs.shapes) == 2 and not outputs.settings.output
    return _tensors(outputs) is not None and (is_all or outputs.settings.head == "detr")


def _settle(outputs: Readout) -> dict[str, str]:
    tensors = _tensors(outputs)
    assert tensors
    if tensors != _RF_DETR and not outputs.settings.head:
        raise InputError(
            f"its outputs {' and '.join(tensors)} look like boxes and logits, but not RF-DETR's, so its preprocessing "
            "is unknown; in a recipe, set head = 'detr' under [onnx], and resize, mean and std as in training"
        )
    logits, needed = outputs.arrays[tensors[1]], max(outputs.class_names) + 1
    if logits.shape[2] not in (needed, needed + 1):
        raise InputError(
            f"the output {tensors[1]} has {logits.shape[2]} logits for each box, but the class ids end at "
            f"{needed - 1}; where ids have gaps, as COCO's do, give names as a table: {{1 = 'person', ...}}"
        )
    # Most queries find nothing. A softmax model says so in its last column.
    says_nothing = (logits.argmax(axis=2) == needed) & (logits[..., -1] > 0)
    if not outputs.settings.activation and tensors != _RF_DETR and says_nothing.mean() > 0.5:
        raise InputError("its last logit seems to mean 'no object'; set activation to softmax or sigmoid under [onnx]")
    return {"boxes": tensors[0], "scores": tensors[1], "activation": outputs.settings.activation or "sigmoid"}


def _pairs(outputs: Readout) -> int:
    """A sigmoid model may give a box several classes, and keeps as many pairs as it has queries."""
    return outputs.shapes[outputs.settings.boxes][1] if outputs.settings.activation == "sigmoid" else 0


def _write(op: Writer, outputs: Readout, values: Mapping[str, Value]) -> Candidates[Value]:
    settings, ids = outputs.settings, sorted(outputs.class_names)
    boxes, logits = (op("Cast", values[name], to=FLOAT) for name in (settings.boxes, settings.scores))
    scores = op("Sigmoid", logits) if settings.activation == "sigmoid" else op("Softmax", logits, axis=2)
    shape = (outputs.shapes[settings.boxes][1], len(ids))
    found = write_labels(op, boxes, op.pick(scores, ids, axis=2), shape, _pairs(outputs))
    return found._replace(classes=op("Gather", np.array(ids, np.float32), op("Cast", found.classes, to=INT64)))


def _compute(outputs: Readout, arrays: Mapping[str, Array]) -> Candidates[Array]:
    settings, ids = outputs.settings, np.array(sorted(outputs.class_names))
    logits = arrays[settings.scores][0]
    total = np.logaddexp(0, logits) if settings.activation == "sigmoid" else np.logaddexp.reduce(logits, 1)[:, None]
    found = compute_labels(arrays[settings.boxes][0], np.exp(logits - total)[:, ids], _pairs(outputs))
    return found._replace(classes=ids[found.classes])


HEAD = Head(
    takes=lambda outputs: f"two outputs, of [{outputs.batch}, n, 4] boxes and their logits",
    fits=_fits,
    write=_write,
    compute=_compute,
    box_format="cxcywh_normalised",
    settle=_settle,
    recognises=lambda _: True,
    preprocessing={
        "resize": "stretch",
        "antialias": False,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
)
