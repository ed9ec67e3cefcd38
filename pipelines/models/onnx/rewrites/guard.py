"""Makes a detector's ONNX model fail, on any backend, where it would answer with NaN or infinity."""

import onnx

from dalidet.errors import NOT_FINITE
from dalidet.pipelines.models.onnx.session import dtype_of, opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Writer

_UNGUARDED = "guard/COUNT"


def add_guard(model: onnx.ModelProto) -> None:
    """ONNX has no assertion. So COUNT is given an impossible shape, by a node whose name is the message."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [_UNGUARDED if name == "COUNT" else name for name in names]
    op = Writer(opset_of(model), "guard/")
    floats = [output for output in model.graph.output if dtype_of(output).kind == "f"]
    finite = op.is_finite(op("Sum", *(op.totals(one.name, len(one.type.tensor_type.shape.dim)) for one in floats)))
    is_image = op("Greater", op.cut("GEOMETRY", 0, 1, axis=1), 0.0)  # a warm-up sends zeros
    faults = op("ReduceSum", op("Cast", op("And", is_image, op("Not", finite)), to=FLOAT), keepdims=0)
    op("Reshape", _UNGUARDED, op("Add", op("Cast", faults, to=INT64), op("Shape", _UNGUARDED)), name="COUNT")
    op.nodes[-1].name = NOT_FINITE
    model.graph.node.extend(op.nodes)
