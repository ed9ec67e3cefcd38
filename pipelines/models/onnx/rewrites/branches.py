"""Gives a detector's ONNX model one branch for each of a few batch sizes.

On a GPU, ONNX Runtime plans a convolution again whenever its input's shape changes, which takes longer than the batch.
A node in a branch only ever sees one shape. The branches share their weights and one pool of memory.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from dalidet.pipelines.models.onnx.order import needed_nodes
from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import Value, Writer

_INNER = "net/"
_SHARED_FROM = 64  # values; shapes and scalars stay in each branch, where ONNX Runtime keeps them on the host


def with_branches(model: onnx.ModelProto, sizes: Sequence[int]) -> onnx.ModelProto:
    """A batch takes the branch of the first of `sizes` that holds it, and is filled up with copies of its images."""
    inner = onnx.compose.add_prefix(model, _INNER, rename_nodes=False, rename_functions=False)
    weights = _take_weights(inner.graph)
    op = Writer(opset_of(model), "batch/")
    images = op.cut(op("Shape", model.graph.input[0].name), 0, 1, axis=0)
    branch = _branch(inner, sizes[-1], images)
    for size in reversed(sizes[:-1]):
        choice = Writer(opset_of(model), f"batch/choice{size}/")
        fits = choice("Less", images, [size + 1])
        outputs = [_renamed(output, f"{fits}/{output.name}") for output in model.graph.output]
        arms = {"then_branch": _branch(inner, size, images), "else_branch": branch}
        node = onnx.helper.make_node("If", [fits], [output.name for output in outputs], **arms)
        branch = onnx.helper.make_graph([*choice.nodes, node], f"from{size}", [], outputs)
    op.nodes += branch.node
    for last, output in zip(branch.output, model.graph.output, strict=True):
        op("Identity", last.name, name=output.name)
    constants = [*weights, *branch.initializer]
    inner.graph.CopyFrom(onnx.helper.make_graph(op.nodes, "detector", model.graph.input, model.graph.output, constants))
    return inner


def _take_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Removes the large constants from `graph`."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    large = [index for index, tensor in enumerate(graph.initializer) if math.prod(tensor.dims) >= _SHARED_FROM]
    return [graph.initializer.pop(index) for index in reversed(large)]


def _branch(inner: onnx.ModelProto, size: int, images: Value) -> onnx.GraphProto:
    op = Writer(opset_of(inner), f"batch/{size}/")
    rows = op("Mod", np.arange(size), images)
    for tensor in inner.graph.input:
        op("Gather", tensor.name.removeprefix(_INNER), rows, name=tensor.name)
    op.nodes += needed_nodes(inner.graph)  # ONNX Runtime sorts only the outermost graph itself
    outputs = [_renamed(output, op("Slice", output.name, [0], images, [0])) for output in inner.graph.output]
    return onnx.helper.make_graph(op.nodes, f"batch{size}", [], outputs, inner.graph.initializer)


def _renamed(tensor: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, tensor.type.tensor_type.elem_type, None)
