"""Gives a detector's ONNX model one branch for each of a few batch sizes and shapes.

On a GPU, ONNX Runtime plans a convolution again whenever its input's shape changes, which takes longer than the batch.
A node in a branch only ever sees one shape. The branches share their weights and one pool of memory.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from dalidet.pipelines.models.onnx.order import needed_nodes, with_prefix
from dalidet.pipelines.models.onnx.rewrites.cropping import content_sizes
from dalidet.pipelines.models.onnx.rewrites.suppression import contenders_for, write_with_batched_nms
from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT, INT64, Value, Writer

_BranchShape = tuple[int, int]

_INNER = "net/"
_BATCHED_NMS_FROM = 8  # images; for fewer, its hundred nodes launch more kernels than the operator does
_SHARED_FROM = 64  # values; shapes and scalars stay in each branch, where ONNX Runtime keeps them on the host


def with_branches(
    model: onnx.ModelProto, sizes: Sequence[int], shapes_hw: Sequence[_BranchShape] = ()
) -> onnx.ModelProto:
    """A batch takes the first of `sizes` that holds it, and is filled up with copies of its images.

    It is cut down to the first of `shapes_hw`, if there are any, that holds all of them.
    """
    inner = with_prefix(model, _INNER)
    weights = _take_weights(inner.graph)
    op = Writer(opset_of(model), "batch/")
    images = op.cut(op("Shape", model.graph.input[0].name), 0, 1, axis=0)
    needs = images
    batches: list[tuple[int, ...]] = [(size,) for size in sizes]
    if shapes_hw:
        batches = [(size, *shape_hw) for size in sizes for shape_hw in shapes_hw]
        largest_hw = op.reduced("ReduceMax", op("Cast", content_sizes(op, "GEOMETRY"), to=FLOAT), [0])
        needs = op("Concat", images, op("Cast", op.pick(largest_hw, 0, axis=0), to=INT64), axis=0)
    branch = _first_that_fits(op, inner, batches, images, needs)
    op.nodes += branch.node
    for last, output in zip(branch.output, model.graph.output, strict=True):
        op("Identity", last.name, name=output.name)
    constants = [*weights, *branch.initializer]
    inner.graph.CopyFrom(onnx.helper.make_graph(op.nodes, "detector", model.graph.input, model.graph.output, constants))
    return inner


def _first_that_fits(
    outermost: Writer, inner: onnx.ModelProto, batches: Sequence[tuple[int, ...]], images: Value, needs: Value
) -> onnx.GraphProto:
    """Each of `batches`, like `needs`, is a size and perhaps a height and width. Each size's last fits any image."""
    if len(batches) == 1:
        return _branch(inner, batches[0], images)
    first = [batch for batch in batches if batch[0] == batches[0][0]]
    op = Writer(opset_of(inner), f"batch/choice{_name(batches[0])}of{len(batches)}/")
    if len(first) < len(batches):  # within a branch, ONNX Runtime would compare on the GPU and wait for the result
        fits = _fits(outermost, images, first[0][:1])
    else:
        first = first[:1]
        fits = _fits(op, needs, first[0])
    outputs = [_renamed(output, f"{fits}/{output.name}") for output in inner.graph.output]
    arms = {
        "then_branch": _first_that_fits(outermost, inner, first, images, needs),
        "else_branch": _first_that_fits(outermost, inner, batches[len(first) :], images, needs),
    }
    node = onnx.helper.make_node("If", [fits], [output.name for output in outputs], **arms)
    return onnx.helper.make_graph([*op.nodes, node], fits, [], outputs)


def _fits(op: Writer, needs: Value, room: tuple[int, ...]) -> Value:
    excess = op("Cast", op("Greater", needs, room), to=FLOAT)
    return op("Less", op.reduced("ReduceMax", excess, [0]), 1.0)


def _name(batch: tuple[int, ...]) -> str:
    return "x".join(map(str, batch))


def _take_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Removes the large constants from `graph`."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    large = [index for index, tensor in enumerate(graph.initializer) if math.prod(tensor.dims) >= _SHARED_FROM]
    return [graph.initializer.pop(index) for index in reversed(large)]


def _branch(inner: onnx.ModelProto, batch: tuple[int, ...], images: Value) -> onnx.GraphProto:
    size, *shape_hw = batch
    op = Writer(opset_of(inner), f"batch/{_name(batch)}/")
    rows = op("Mod", np.arange(size), images)
    pixels = op("Slice", "PIXELS", [0, 0], shape_hw, [2, 3]) if shape_hw else "PIXELS"
    op("Gather", pixels, rows, name=f"{_INNER}PIXELS")
    op("Gather", "GEOMETRY", rows, name=f"{_INNER}GEOMETRY")
    nodes = needed_nodes(inner.graph)  # ONNX Runtime sorts only the outermost graph itself
    if size >= _BATCHED_NMS_FROM:
        height, width = (axis.dim_value for axis in inner.graph.input[0].type.tensor_type.shape.dim[2:])
        write_with_batched_nms(op, nodes, contenders_for((height, width)))
    else:
        op.nodes += nodes
    outputs = [_renamed(output, op("Slice", output.name, [0], images, [0])) for output in inner.graph.output]
    return onnx.helper.make_graph(op.nodes, f"batch{_name(batch)}", [], outputs, inner.graph.initializer)


def _renamed(tensor: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, tensor.type.tensor_type.elem_type, None)
