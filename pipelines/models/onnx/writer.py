"""Appends nodes to an ONNX graph. Only operators whose form is the same from opset 11 on are used, but to reduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

Value = str  # a tensor's name
Operand = Value | float | Sequence[Any] | np.ndarray[Any, Any]

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64
END = 2**31  # of a slice that runs to the last element


class Writer:
    def __init__(self, opset: int, prefix: str = "dalidet/") -> None:
        self._opset, self._prefix = opset, prefix
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *operands: Operand, name: str = "", **attributes: Any) -> Value:
        """Adds one node and returns its output. Plain numbers become int64 or float32 constants."""
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        name = name or self.new_name()
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def new_name(self) -> Value:
        return f"{self._prefix}{len(self.nodes)}"

    def inner(self) -> "Writer":
        """For the subgraph of a node that is about to be added."""
        return Writer(self._opset, f"{self.new_name()}/inner/")

    def top_indices(self, values: Value, count: int | Value) -> Value:
        """Along the last axis, largest first."""
        indices = f"{self('TopK', values, [count] if isinstance(count, int) else count)}/indices"
        self.nodes[-1].output.append(indices)
        return indices

    def cut(self, values: Value, start: int, end: int, *, axis: int) -> Value:
        return self("Slice", values, [start], [end], [axis])

    def pick(self, values: Value, index: int | Sequence[Any], *, axis: int) -> Value:
        return self("Gather", values, index, axis=axis)

    def rows_at(self, values: Value, indices: Value, dims: Sequence[int] = ()) -> Value:
        """The rows of (B, n, *dims) that (B, k) name."""
        if dims:
            indices = self("Expand", self("Reshape", indices, [0, 0, *[1] * len(dims)]), [1, 1, *dims])
        return self("GatherElements", values, indices, axis=1)

    def reduced(self, operator: str, values: Value, axes: list[int]) -> Value:
        """The axes stay, with a length of 1."""
        takes_input = self._opset >= (13 if operator == "ReduceSum" else 18)
        return self(operator, values, axes) if takes_input else self(operator, values, axes=axes)

    def unsqueezed(self, values: Value, axis: int) -> Value:
        return self("Unsqueeze", values, [axis]) if self._opset >= 13 else self("Unsqueeze", values, axes=[axis])

    def totals(self, values: Value, rank: int) -> Value:
        """(B, 1): the sum of each image's values."""
        sums = self.reduced("ReduceSum", self("Cast", values, to=FLOAT), list(range(1, rank)))
        return self("Reshape", sums, [0, 1])

    def is_finite(self, values: Value) -> Value:
        return self("Less", self("Abs", values), float("inf"))

    def _constant(self, value: Any) -> Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self("Constant", value=onnx.numpy_helper.from_array(array))
