"""Puts a graph's nodes in an order that runs. Converters to fp16 append theirs at the end, wherever they belong."""

import graphlib
from collections.abc import Iterator

import onnx


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that its outputs depend on."""
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    wanted = [maker[output.name] for output in graph.output]
    while wanted:
        if (index := wanted.pop()) not in needs:
            needs[index] = [maker[name] for name in read_by(graph.node[index]) if name in maker]
            wanted += needs[index]
    sorter, ready, order = graphlib.TopologicalSorter(needs), list[int](), []
    sorter.prepare()
    while sorter.is_active():  # as near to the file's own order as can be, which keeps few tensors alive
        ready = sorted([*ready, *sorter.get_ready()], reverse=True)
        order.append(graph.node[ready[-1]])
        sorter.done(ready.pop())
    return order


def with_prefix(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    """A copy whose tensors have `prefix`, so that it can lie within another graph."""
    inner = onnx.compose.add_prefix(model, prefix, rename_functions=False)  # only with the nodes does it do subgraphs
    for node in inner.graph.node:
        node.name = node.name.removeprefix(prefix)  # the guard's is a message
    return inner


def read_by(node: onnx.NodeProto) -> Iterator[str]:
    """A subgraph may read any tensor of the graph around it."""
    yield from node.input
    for attribute in node.attribute:
        own = {name for inner in attribute.g.node for name in inner.output} | {one.name for one in attribute.g.input}
        yield from (name for inner in attribute.g.node for name in read_by(inner) if name not in own)
