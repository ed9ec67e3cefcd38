"""Reduces an ONNX graph to the nodes that depend on the pixels, with every shape and constant known.

ONNX Runtime works those out in one run, so the arithmetic on shapes that exporters leave behind needs no code here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.order import needed_nodes
from dalidet.pipelines.models.onnx.session import open_session, opset_of
from dalidet.pipelines.models.onnx.writer import Value, Writer
from dalidet.pipelines.recipe import MOST_DETECTIONS

Dims = tuple[int, ...]

SELECTIONS = ("NonMaxSuppression", "NonZero")  # their number of rows depends on the image
_VALUES_READ = {"Shape": 0, "Size": 0, "CastLike": 1}  # of their other inputs, these read only the shape or type


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[str]  # an empty name is an input that is left out
    outputs: list[str]
    attributes: dict[str, Any]  # as the file gives them
    defaults: dict[str, Any]  # of the operator's attributes, where ONNX has one


@dataclass(frozen=True)
class Graph:
    """The graph of one image."""

    input: str
    outputs: list[str]
    nodes: list[Node]
    shapes: dict[str, Dims]  # of the tensors that depend on the pixels
    constants: dict[str, NDArray[Any]]  # the others that `nodes` read
    opset: int
    padded_axes: dict[str, set[int]] = field(default_factory=dict)  # whose length depends on the image, in the file


def analyse(model: onnx.ModelProto, pixels: NDArray[Any], known_operators: Mapping[str, object]) -> Graph:
    """`model` has one input, which takes `pixels`. If those are a batch of several, the graph is cut down to one."""
    source, outputs = model.graph.input[0].name, [tensor.name for tensor in model.graph.output]
    live, nodes, opset = {source}, [], opset_of(model)
    for node in needed_nodes(model.graph):
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)  # it may read any tensor
        if has_subgraph or live.intersection(node.input[: _VALUES_READ.get(node.op_type)]):
            live.update(filter(None, node.output))
            name = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
            attributes = {one.name: _value_of(one) for one in node.attribute}
            nodes.append(Node(name, list(node.input), list(node.output), attributes, _defaults_of(name, opset)))
    if unknown := sorted({node.operator for node in nodes} - set(known_operators)):
        raise NoProgram(f"it uses {', '.join(unknown)}, which the compiled engine lacks")
    if not live.issuperset(outputs):
        raise NoProgram("its boxes, scores or classes do not depend on the image")
    read = {name for node in nodes for name in node.inputs if name} - live
    shapes, constants = _measure(_with_most_rows(model, live), pixels, sorted(live), read)
    graph = Graph(source, outputs, nodes, shapes, constants, opset)
    if not any(node.operator in SELECTIONS for node in nodes):
        return _for_one_image(graph, len(pixels))
    if len(pixels) > 1:
        raise NoProgram(f"it chooses boxes in a fixed batch of {len(pixels)}; export it with a batch of 1")
    shorter = _measure(_with_most_rows(model, live, fewer=1), pixels, sorted(live), set())[0]
    axes = {name: _differing_axes(shapes[name], shorter[name]) for name in live}
    return replace(graph, padded_axes={name: differing for name, differing in axes.items() if differing})


def _differing_axes(first: Dims, second: Dims) -> set[int]:
    return {axis for axis, (one, other) in enumerate(zip(first, second, strict=False)) if one != other}


def _value_of(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _defaults_of(operator: str, opset: int) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(operator, opset).attributes if onnx.defs.has(operator, opset) else {}
    return {name: _value_of(one.default_value) for name, one in attributes.items() if one.default_value.type}


def _with_most_rows(model: onnx.ModelProto, live: set[str], fewer: int = 0) -> onnx.ModelProto:
    """A copy in which each selection gives zeros, in as many rows as it can ever have, less `fewer`."""
    copy, op = onnx.ModelProto(), Writer(opset_of(model), "most_rows/")
    copy.CopyFrom(model)
    for node in copy.graph.node:
        if node.op_type not in SELECTIONS or node.output[0] not in live:
            continue
        if node.op_type == "NonZero":
            sides = [op("Reshape", op("Size", one), [1]) for one in (op("Shape", node.input[0]), node.input[0])]
            shape = op("Sub", op("Concat", *sides, axis=0), [0, fewer])
        else:
            shape = op("Concat", op("Sub", _most_kept(op, node), [fewer]), [3], axis=0)
        zero = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
        node.CopyFrom(onnx.helper.make_node("ConstantOfShape", [shape], node.output, value=zero))
    copy.graph.node.extend(op.nodes)
    del copy.graph.value_info[:]
    return copy


def _most_kept(op: Writer, nms: onnx.NodeProto) -> Value:
    """(1,): the rows of an NMS at its fullest. No answer has room for more than `MOST_DETECTIONS` of a class."""
    batch, classes, limit = (op.pick(op("Shape", nms.input[1]), [axis], axis=0) for axis in range(3))
    for bound in ([MOST_DETECTIONS], [*nms.input, ""][2] or [0]):
        limit = op("Where", op("Less", limit, bound), limit, bound)
    return op("Mul", op("Mul", batch, classes), limit)


def _measure(
    probe: onnx.ModelProto, pixels: NDArray[Any], live: list[str], read: set[str]
) -> tuple[dict[str, Dims], dict[str, NDArray[Any]]]:
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in probe.graph.initializer if one.name in read}
    computed = sorted(read - set(stored))
    probe.graph.node.extend(onnx.helper.make_node("Shape", [name], [f"{name}/shape"]) for name in live)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in [*(f"{one}/shape" for one in live), *computed])
    try:
        values = open_session(probe, optimise=False).run(None, {probe.graph.input[0].name: pixels})
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise NoProgram(f"its shapes cannot be fixed ({' '.join(str(error).split())[:200]})") from None
    shapes = {name: tuple(shape.tolist()) for name, shape in zip(live, values, strict=False)}
    return shapes, stored | dict(zip(computed, values[len(live) :], strict=True))


def _for_one_image(graph: Graph, batch: int) -> Graph:
    """Takes the first axis of every tensor to hold the batch. The build's check against the file shows if it does."""
    if batch == 1:
        return graph
    if any(not shape or shape[0] % batch for shape in graph.shapes.values()):
        raise NoProgram(f"its fixed batch of {batch} is built into it; export it with a batch of 1")
    constants = dict(graph.constants)
    for node in graph.nodes:
        for name in set(node.inputs) & set(constants):
            rows, rank = graph.constants[name], len(graph.shapes[node.outputs[0]])
            repeats = rows.ndim == rank > 1 and len(rows) == batch and np.array_equal(rows[1:], rows[:-1])
            if repeats and not node.operator.startswith("Conv"):
                constants[name] = rows[:1]
    shapes = {name: (shape[0] // batch, *shape[1:]) for name, shape in graph.shapes.items()}
    return Graph(graph.input, graph.outputs, graph.nodes, shapes, constants, graph.opset)
