"""The ONNX graph of one image as a PyTorch module for any number of them.

A tensor of shape (n, ...) is held as (images x n, ...), so a usual network becomes the usual batched one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dalidet.builds.card import Precision
from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.analysis import Graph, Node
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.operators import ON_FEATURE_MAPS, OPERATORS, Operator

_BOX_WIDTH = 4


class Imported(nn.Module):
    """In fp16, the boxes are still decoded in fp32: fp16 can place an edge only to half a pixel.

    That holds for every layer with at most four outputs, for all arithmetic after the last wider layer, and for
    whatever meets one of their results.
    """

    def __init__(self, graph: Graph, precision: Precision) -> None:
        super().__init__()
        self._graph = graph
        self._types = _types_of(graph, torch.float16 if precision == "fp16" else torch.float32)
        self._buffers_by_name: dict[tuple[str, torch.dtype | None], str] = {}
        self._last_reader = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
        for node, dtype in zip(graph.nodes, self._types, strict=True):
            for name in node.inputs[: OPERATORS[node.operator].tensors]:
                if name in graph.constants and (name, dtype) not in self._buffers_by_name:
                    self._buffers_by_name[name, dtype] = buffer = f"constant_{len(self._buffers_by_name)}"
                    self.register_buffer(buffer, _typed(torch.from_numpy(np.array(graph.constants[name])), dtype))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The graph's outputs, each with the images along its first axis."""
        graph, images = self._graph, pixels.shape[0]
        values = {graph.input: pixels}
        for index, (node, dtype) in enumerate(zip(graph.nodes, self._types, strict=True)):
            results = self._run(node, values, dtype, images)
            for name, result in zip(node.outputs, results, strict=False):
                first, *rest = graph.shapes[name] or (1,)
                merged = (images * first, *rest)
                values[name] = result if result.shape[1:] == merged[1:] and result.ndim > 1 else result.reshape(merged)
            for name in node.inputs:
                if self._last_reader[name] == index and name not in graph.outputs:
                    values.pop(name, None)
        return [values[name] for name in graph.outputs]

    def _run(self, node: Node, values: dict[str, Tensor], dtype: torch.dtype | None, images: int) -> Sequence[Tensor]:
        operator, call = OPERATORS[node.operator], Call(node, self._graph)
        names = [name for name in node.inputs[: operator.tensors] if name]
        merged = node.operator in ON_FEATURE_MAPS or _is_rowwise(operator, call, names)
        rank = max(len(call.result), *(len(call.shape(index)) for index in range(len(names))))
        tensors = []
        for index, name in enumerate(names):
            live = name in values
            tensor = _typed(values[name], dtype) if live else getattr(self, self._buffers_by_name[name, dtype])
            if not merged:
                ones = [1] * (rank - len(call.shape(index))) if operator.broadcasts else []
                tensor = tensor.reshape(images if live else 1, *ones, *call.shape(index))
            tensors.append(tensor)
        given = operator.run(call, *tensors)
        call.refuse_unread(operator.ignores)
        results = [given] if isinstance(given, Tensor) else given
        if any(name in (*self._last_reader, *self._graph.outputs) for name in node.outputs[len(results) :] if name):
            raise NoProgram(f"it uses a further output of {node.operator}, which the compiled engine lacks")
        return results


def _is_rowwise(operator: Operator, call: Call, names: list[str]) -> bool:
    """Whether the node can run with the images merged into its first axis."""
    graph, result = call.graph, call.result
    live = [graph.shapes[name] for name in (*names, *call.node.outputs) if name in graph.shapes]
    constants = [graph.constants[name].shape for name in names if name in graph.constants]
    return (
        operator.rowwise
        and len(result) > 1
        and all(len(shape) == len(result) and shape[0] == result[0] for shape in live)
        and all(len(shape) < len(result) or shape[0] == 1 for shape in constants)
        and not (call.node.operator == "Slice" and min(call.operand(4, default=[1])) < 0)
    )


def _typed(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (torch.float32 if tensor.dtype == torch.float64 else tensor.dtype)
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor


def _types_of(graph: Graph, usual: torch.dtype) -> list[torch.dtype | None]:
    """The type to which each node's floating inputs are brought; None leaves them as they are."""
    before_layers: set[str] = set()
    for node in reversed(graph.nodes):
        if _is_wide_layer(node, graph) or before_layers.intersection(node.outputs):
            before_layers.update(node.inputs)
    types: list[torch.dtype | None] = []
    exact: set[str] = set()
    for node in graph.nodes:
        operator = OPERATORS[node.operator]
        if operator.weighted:
            is_exact = not _is_wide_layer(node, graph)
        else:
            is_last = not operator.moves and not before_layers.intersection(node.outputs)
            is_exact = is_last or bool(exact.intersection(node.inputs[: operator.tensors]))
        if is_exact:
            exact.update(node.outputs)
        types.append(None if operator.moves else torch.float32 if is_exact else usual)
    return types


def _is_wide_layer(node: Node, graph: Graph) -> bool:
    if not OPERATORS[node.operator].weighted:
        return False
    return graph.shapes[node.outputs[0]][1 if node.operator in ON_FEATURE_MAPS else -1] > _BOX_WIDTH
