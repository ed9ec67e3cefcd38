"""Oriented boxes. A row's extras are their centre, size and angle on the canvas."""

import numpy as np
import onnx

from dalidet.builds.card import Card
from dalidet.pipelines.models.onnx.tasks import Chosen, Functions, Outputs, Values
from dalidet.pipelines.models.onnx.tasks.symbols import Symbol
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer
from dalidet.tasks.gaussians import distance_at, distance_between, gaussian_of

_BLOCK = 128  # candidates that one turn of the NMS settles


def oriented_outputs(functions: Functions, chosen: Chosen, card: Card) -> Outputs:
    """Where x and y have unequal scales, each side gets its own new length, and the width its new direction."""
    x, y, width, height, angle = (chosen.extras[..., column] for column in range(5))
    (_, scale_x, offset_x), (_, scale_y, offset_y) = chosen.along("x"), chosen.along("y")
    cos, sin = angle.cos(), angle.sin()
    turn = cos * sin * (scale_x - scale_y) / (cos * cos * scale_y + sin * sin * scale_x)
    columns = [
        (x - offset_x) / scale_x,
        (y - offset_y) / scale_y,
        width * _length(cos / scale_x, sin / scale_y),
        height * _length(sin / scale_x, cos / scale_y),
        angle + turn.atan(),
    ]
    boxes = functions.cat([column[..., None] for column in columns], -1)
    return {"ORIENTED_BOXES": boxes.where(chosen.scores[..., None] > 0, 0)}


def upright_around(functions: Functions, boxes: Values, *, as_corners: bool) -> Values:
    """From (..., 5) to the (..., 4) corners, or centre and size, of the upright box that holds each."""
    centre, width, height, angle = boxes[..., :2], boxes[..., 2:3], boxes[..., 3:4], boxes[..., 4:]
    cos, sin = angle.cos().abs(), angle.sin().abs()
    size = functions.cat([width * cos + height * sin, width * sin + height * cos], -1)
    return functions.cat([centre - size / 2, centre + size / 2] if as_corners else [centre, size], -1)


def _length(x: Values, y: Values) -> Values:
    return (x * x + y * y).sqrt()


def write_rotated_nms(
    op: Writer, boxes: Value, scores: Value, classes: Value, *, iou: float, min_score: float, limit: int
) -> Value:
    """As `dalidet.nms.rotated`, for ONNX Runtime: the (B, n) scores, with 0 for each candidate that is dropped."""
    total = op.cut(op("Shape", scores), 1, 2, axis=0)
    order = op.top_indices(scores, total)
    ranked = Symbol(op, op.rows_at(boxes, order, [5]))
    x, y, width, height, angle = (ranked[..., column] for column in range(5))
    fields = [op.rows_at(scores, order), op.rows_at(classes, order)]
    fields += [one.name for one in gaussian_of(x, y, width, height, angle.cos(), angle.sin())]
    body = _nms_turn(op.inner(), fields, total, iou=iou, min_score=min_score, limit=limit)
    kept = op("Loop", "", np.array(True), op.cut(scores, 0, 0, axis=1), body=body)
    settled = op("Slice", order, [0], op.cut(op("Shape", kept), 1, 2, axis=0), [1])
    # Zeros, but a NaN stays one: a broken model must not pass for one that sees nothing.
    return op("Mul", scores, op("ScatterElements", op("Mul", scores, 0.0), settled, kept, axis=1))


def _nms_turn(
    op: Writer, fields: list[Value], total: Value, *, iou: float, min_score: float, limit: int
) -> onnx.GraphProto:
    """Appends to `kept` a 1 or a 0 for each of the next best candidates. It goes on while an image needs more."""
    turn, goes_on, kept = (op.new_name() + name for name in ("/turn", "/goes_on", "/kept"))
    start = op("Mul", turn, [_BLOCK])
    stop = op("Add", start, [_BLOCK])
    places = op("Cast", op("Range", 0, op.pick(total, 0, axis=0), 1), to=FLOAT)
    own, better = (
        [Symbol(op, op("Slice", field, first, stop, [-1]))[index] for field in (places, *fields)]
        for first, index in ((start, (..., slice(None), None)), ([0], (..., None, slice(None))))
    )
    is_near = distance_between(own[3:], better[3:], Symbol.log) < distance_at(iou)
    covers = is_near & own[2].eq(better[2]) & (better[0] < own[0])
    is_covered = Symbol(op, op("Cast", covers.name, to=FLOAT)).amax(-1, keepdim=True)
    is_scored = Symbol(op, op("Cast", (own[1] > min_score).name, to=FLOAT))
    longer = Symbol(op, op("Concat", kept, (is_scored * (1 - is_covered))[..., 0].name, axis=1))
    is_open = is_scored[..., -1, :].where(longer.sum(-1, keepdim=True) < limit, 0).amax(0, keepdim=True) > 0
    more = op("Reshape", op("And", is_open.name, op("Less", stop, total)), np.zeros(0, np.int64))
    declare, flag = onnx.helper.make_tensor_value_info, onnx.TensorProto.BOOL
    inputs = [declare(turn, INT64, []), declare(goes_on, flag, []), declare(kept, FLOAT, [None, None])]
    outputs = [declare(more, flag, []), declare(longer.name, FLOAT, [None, None])]
    return onnx.helper.make_graph(op.nodes, "rotated_nms", inputs, outputs)
