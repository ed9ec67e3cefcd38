"""The ONNX graph of one image as a PyTorch module for any number of them.

A tensor of shape (n, ...) is held as (images x n, ...), so a usual network becomes the usual batched one.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from dalidet.builds.card import DTYPES, Precision
from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.analysis import SELECTIONS, Graph, Node
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.operators import ON_FEATURE_MAPS, OPERATORS, Operator
from dalidet.pipelines.models.onnx.importer.padded import run_padded
from dalidet.pipelines.models.onnx.importer.sizes import Sizes

_BOX_WIDTH = 4


class Imported(nn.Module):
    """In fp16, the boxes are still decoded in fp32: fp16 can place an edge only to half a pixel.

    That holds for every layer with at most four outputs, for all arithmetic after the last wider layer, and for
    whatever meets one of their results.

    With `sizes`, it takes each of those sizes of input, and otherwise only the one that `graph` was analysed for.
    """

    def __init__(self, graph: Graph, precision: Precision, sizes: Sizes | None = None) -> None:
        super().__init__()
        self._graph, self._sizes = graph, sizes
        self._tables = sizes.tables if sizes else {}
        if sizes:
            self.cells_hw = nn.Buffer(torch.tensor(sizes.cells_hw))
        self._types = _types_of(graph, getattr(torch, DTYPES[precision]))
        self._buffers_by_name: dict[tuple[str, torch.dtype | None], str] = {}
        self._last_reader = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
        for node, dtype in zip(graph.nodes, self._types, strict=True):
            for name in node.inputs[: OPERATORS[node.operator].tensors]:
                if name in graph.constants and (name, dtype) not in self._buffers_by_name:
                    self._buffers_by_name[name, dtype] = buffer = f"constant_{len(self._buffers_by_name)}"
                    array = self._tables.get(name, graph.constants[name])
                    self.register_buffer(buffer, _typed(_constant(array, node), dtype))

    def forward(self, pixels: Tensor, known: Mapping[str, Tensor] | None = None) -> list[Tensor]:
        """The graph's outputs, each with the images along its first axis. Rows of padding are 0.

        A tensor that is `known` takes the place of the one that its node makes.
        """
        graph, images = self._graph, pixels.shape[0]
        table_row = None
        if self._sizes:
            lines, columns = (side // self._sizes.stride for side in pixels.shape[2:])
            graph = self._sizes.graph_for(graph, (lines, columns))
            is_own = (self.cells_hw[:, 0] == lines) & (self.cells_hw[:, 1] == columns)
            table_row = (is_own * torch.arange(len(is_own), device=pixels.device)).sum(0, keepdim=True)
        values: dict[str, Tensor] = {graph.input: pixels}
        masks: dict[str, Tensor] = {}  # see padded.py
        for index, (node, dtype) in enumerate(zip(graph.nodes, self._types, strict=True)):
            try:
                results, real = self._run(Call(node, graph, dtype, self._graph), values, masks, images, table_row)
                results = [(known or {}).get(name, result) for name, result in zip(node.outputs, results, strict=False)]
                values |= _by_name(node, graph, results, images)
                masks |= _by_name(node, graph, real, images)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                cause = str(error).partition("\n")[0]
                raise NoProgram(f"its {node.operator} does not run in PyTorch ({cause})") from None
            for name in node.inputs:
                if self._last_reader[name] == index and name not in graph.outputs:
                    values.pop(name, None)
        return [values[name].masked_fill(~masks[name], 0) if name in masks else values[name] for name in graph.outputs]

    def _run(
        self, call: Call, values: dict[str, Tensor], masks: dict[str, Tensor], images: int, table_row: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The node's results and, if they have padding, their masks."""
        node, operator = call.node, OPERATORS[call.node.operator]
        names = node.inputs[: operator.tensors]
        has_padding = node.operator in SELECTIONS or any(name in masks for name in names)
        merged = node.operator in ON_FEATURE_MAPS or (_is_rowwise(operator, call, names) and not has_padding)
        rank = max(len(call.result), *(len(call.shape(index)) for index, name in enumerate(names) if name))

        def laid_out(index: int, tensor: Tensor | None) -> Tensor | None:
            if tensor is None or merged:
                return tensor
            ones = [1] * (rank - len(call.shape(index))) if operator.broadcasts else []
            return tensor.reshape(images if names[index] in values else 1, *ones, *call.shape(index))

        tensors = [laid_out(index, self._tensor(name, values, call, table_row)) for index, name in enumerate(names)]
        if has_padding:
            made = run_padded(call, tensors, [laid_out(index, masks.get(name)) for index, name in enumerate(names)])
        else:
            made = operator.results(call, tensors), []
        if any(name in (*self._last_reader, *self._graph.outputs) for name in node.outputs[len(made[0]) :] if name):
            raise NoProgram(f"it uses a further output of {node.operator}, which the compiled engine lacks")
        return made

    def _tensor(self, name: str, values: dict[str, Tensor], call: Call, table_row: Tensor | None) -> Tensor | None:
        if name in values or not name:
            return _typed(values[name], call.dtype) if name else None
        constant: Tensor = getattr(self, self._buffers_by_name[name, call.dtype])
        if name not in self._tables:
            return constant
        shape = call.graph.constants[name].shape
        return constant[table_row, torch.arange(math.prod(shape), device=constant.device)].reshape(shape)


def _by_name(node: Node, graph: Graph, results: list[Tensor], images: int) -> dict[str, Tensor]:
    """Each in the shape that it is held in."""
    held = {}
    for name, result in zip(node.outputs, results, strict=False):
        first, *rest = graph.shapes[name] or (1,)
        is_merged = result.ndim > 1 and statically_known_true(sym_eq([*result.shape[1:]], rest))
        held[name] = result if is_merged else result.reshape(images * first, *rest)
    return held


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


def _constant(array: NDArray[Any], node: Node) -> Tensor:
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:
        raise NoProgram(f"it uses {node.operator} on {array.dtype}, which the compiled engine lacks")
    return torch.from_numpy(np.array(array))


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
        if is_exact or operator.counts:
            exact.update(node.outputs)
        types.append(None if operator.moves else torch.float32 if is_exact else usual)
    return types


def _is_wide_layer(node: Node, graph: Graph) -> bool:
    if not OPERATORS[node.operator].weighted:
        return False
    return (graph.shapes[node.outputs[0]] or (1,))[1 if node.operator in ON_FEATURE_MAPS else -1] > _BOX_WIDTH
