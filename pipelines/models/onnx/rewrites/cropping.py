"""Takes the padding off a detector's input, where its ONNX model runs on any height and width."""

import numpy as np
import onnx

from dalidet.builds.card import Card
from dalidet.pipelines.models.onnx.order import needed_nodes, with_prefix
from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer

_INNER = "net/"


def content_sizes(op: Writer, geometry: Value) -> Value:
    """(B, 2): the height and width of each image on the canvas."""
    return op(
        "Cast", op("Round", op("Mul", op.cut(geometry, 0, 2, axis=1), op.pick(geometry, [3, 2], axis=1))), to=INT64
    )


def one_by_one(model: onnx.ModelProto, card: Card) -> onnx.ModelProto:
    """Runs each image of a batch alone, on its shape or, where the card has none, at its own size.

    A CPU gains nothing from a batch, and needs no fixed shape.
    """
    inner = with_prefix(model, _INNER)
    op = Writer(opset_of(model), "image/")
    index = onnx.helper.make_tensor_value_info("image/index", INT64, [])
    goes_on = onnx.helper.make_tensor_value_info("image/goes_on", onnx.TensorProto.BOOL, [])
    row = op("Reshape", index.name, [1])
    geometry = op("Gather", "GEOMETRY", row)
    corner, size = _window(op, op.pick(content_sizes(op, geometry), 0, axis=0), card)
    starts = op("Concat", row, corner, axis=0)
    ends = op("Add", starts, op("Concat", [1], size, axis=0))
    op("Slice", "PIXELS", starts, ends, [0, 2, 3], name=f"{_INNER}PIXELS")
    shift = op("Concat", [0] * 4, op.pick(corner, [1, 0], axis=0), axis=0)
    op("Sub", geometry, op("Cast", shift, to=FLOAT), name=f"{_INNER}GEOMETRY")
    op.nodes += needed_nodes(inner.graph)  # ONNX Runtime sorts only the outermost graph itself
    outputs = [onnx.helper.make_tensor_value_info(op("Identity", goes_on.name), onnx.TensorProto.BOOL, [])]
    for output in inner.graph.output:
        answer = op.pick(output.name, 0, axis=0)
        outputs.append(onnx.helper.make_tensor_value_info(answer, output.type.tensor_type.elem_type, None))
    body = onnx.helper.make_graph(op.nodes, "image", [index, goes_on], outputs, inner.graph.initializer)

    op = Writer(opset_of(model), "batch/")
    images = op.pick(op("Shape", "GEOMETRY"), 0, axis=0)
    op.nodes.append(onnx.helper.make_node("Loop", [images, ""], [one.name for one in model.graph.output], body=body))
    inner.graph.CopyFrom(onnx.helper.make_graph(op.nodes, "detector", model.graph.input, model.graph.output))
    return inner


def _window(op: Writer, content_hw: Value, card: Card) -> tuple[Value, Value]:
    """The top and left, and the height and width, of the part of the canvas that an image runs on."""
    if not card.shapes_hw:
        return op("Identity", [0, 0]), content_hw
    shapes, corners = np.array(card.shapes_hw), np.array([*map(card.corner_of, card.shapes_hw)])
    is_too_small = op.reduced("ReduceMax", op("Cast", op("Greater", content_hw, shapes), to=FLOAT), [1])
    first = op.pick(op("ArgMin", is_too_small, axis=0, keepdims=0), 0, axis=0)
    return op("Gather", corners, first), op("Gather", shapes, first)
