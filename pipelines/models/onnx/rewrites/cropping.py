"""Takes the padding off a detector's input, where its ONNX model runs on any height and width."""

import onnx

from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import INT64, Value, Writer

_INNER = "net/"


def content_sizes(op: Writer, geometry: Value) -> Value:
    """(B, 2): the height and width of each image on the canvas."""
    return op(
        "Cast", op("Round", op("Mul", op.cut(geometry, 0, 2, axis=1), op.pick(geometry, [3, 2], axis=1))), to=INT64
    )


def one_by_one(model: onnx.ModelProto) -> onnx.ModelProto:
    """Runs each image of a batch alone, at its own size. A CPU gains nothing from a batch, and needs no fixed shape."""
    inner = onnx.compose.add_prefix(model, _INNER, rename_nodes=False, rename_functions=False)
    op = Writer(opset_of(model), "image/")
    index = onnx.helper.make_tensor_value_info("image/index", INT64, [])
    goes_on = onnx.helper.make_tensor_value_info("image/goes_on", onnx.TensorProto.BOOL, [])
    row = op("Reshape", index.name, [1])
    geometry = op("Gather", "GEOMETRY", row, name=f"{_INNER}GEOMETRY")
    ends = op("Concat", op("Add", row, [1]), op.pick(content_sizes(op, geometry), 0, axis=0), axis=0)
    op("Slice", "PIXELS", op("Concat", row, [0, 0], axis=0), ends, [0, 2, 3], name=f"{_INNER}PIXELS")
    op.nodes += inner.graph.node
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
