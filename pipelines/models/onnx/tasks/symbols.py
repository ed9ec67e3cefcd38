"""Values that write ONNX nodes, under the names of PyTorch's methods. They have only what the tasks use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from dalidet.pipelines.models.onnx.writer import END, FLOAT, INT64, Value, Writer


def _method(operator: str, *, reflected: bool = False) -> Any:
    def method(self: "Symbol", *others: "Symbol | float") -> "Symbol":
        operands = [self.name, *(one.name if isinstance(one, Symbol) else float(one) for one in others)]
        return Symbol(self.op, self.op(operator, *operands[:: -1 if reflected else 1]))

    return method


def _reduction(operator: str) -> Any:
    def method(self: "Symbol", axis: int, keepdim: bool = False) -> "Symbol":
        assert keepdim
        return Symbol(self.op, self.op.reduced(operator, self.name, [axis]))

    return method


@dataclass(frozen=True)
class Symbol:
    op: Writer
    name: Value

    __add__ = __radd__ = _method("Add")
    __mul__ = __rmul__ = _method("Mul")
    __sub__, __rsub__ = _method("Sub"), _method("Sub", reflected=True)
    __truediv__, __rtruediv__ = _method("Div"), _method("Div", reflected=True)
    __lt__, __gt__, __and__, eq = map(_method, ("Less", "Greater", "And", "Equal"))
    abs, ceil, floor, round, sqrt = map(_method, ("Abs", "Ceil", "Floor", "Round", "Sqrt"))
    atan, cos, sin, exp, log = map(_method, ("Atan", "Cos", "Sin", "Exp", "Log"))
    minimum, maximum = _method("Min"), _method("Max")
    amax, amin, sum = map(_reduction, ("ReduceMax", "ReduceMin", "ReduceSum"))

    def __getitem__(self, index: tuple[Any, ...]) -> "Symbol":
        """An ellipsis, and then numbers, slices and None for the last axes."""
        assert index[0] is Ellipsis
        op, name, axis = self.op, self.name, -1
        for one in reversed(index[1:]):
            if one is None:
                name = op.unsqueezed(name, axis)
            elif isinstance(one, int):
                name = op.pick(name, one, axis=axis)
            elif one != slice(None):
                name = op("Slice", name, [one.start or 0], [one.stop or END], [axis], [one.step or 1])
            axis -= not isinstance(one, int)
        return Symbol(op, name)

    def clamp(self, min: float | None = None, max: float | None = None) -> "Symbol":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def where(self, condition: "Symbol", other: "Symbol | float") -> "Symbol":
        otherwise = other.name if isinstance(other, Symbol) else float(other)
        return Symbol(self.op, self.op("Where", condition.name, self.name, otherwise))

    def cumsum(self, axis: int) -> "Symbol":
        return Symbol(self.op, self.op("CumSum", self.name, axis))

    def flatten(self, start: int) -> "Symbol":
        return Symbol(self.op, self.op("Reshape", self.name, [0] * start + [-1]))

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "Symbol":
        """One more axis must follow."""
        return Symbol(self.op, self.op("Reshape", self.name, [*[0] * axis, *sizes, -1]))

    def permute(self, *order: int) -> "Symbol":
        return Symbol(self.op, self.op("Transpose", self.name, perm=order))


@dataclass(frozen=True)
class SymbolFunctions:
    op: Writer

    def arange(self, count: int) -> Symbol:
        return Symbol(self.op, self.op("Cast", self.op("Range", 0, count, 1), to=FLOAT))

    def cat(self, parts: Sequence[Symbol], axis: int) -> Symbol:
        return Symbol(self.op, self.op("Concat", *(part.name for part in parts), axis=axis))

    def cast(self, values: Symbol, dtype: str) -> Symbol:
        return Symbol(self.op, self.op("Cast", values.name, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))

    def length(self, values: Symbol, axis: int) -> Symbol:
        return Symbol(self.op, self.op("Cast", self.op.pick(self.op("Shape", values.name), axis, axis=0), to=FLOAT))

    def rows_at(self, values: Symbol, indices: Symbol) -> Symbol:
        """As one table for all images, from which ONNX Runtime copies whole rows."""
        op = self.op
        images, rows = (op.pick(op("Shape", values.name), axis, axis=0) for axis in (0, 1))
        firsts = op("Reshape", op("Mul", op("Range", 0, images, 1), rows), [-1, 1])
        table = op("Flatten", values.name, axis=2)
        return Symbol(op, op("Gather", table, op("Add", op("Cast", indices.name, to=INT64), firsts), axis=0))
