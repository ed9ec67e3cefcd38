"""What an operator may ask about its node."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.analysis import Dims, Graph, Node


@dataclass(frozen=True)
class Call:
    """One node's attributes, constant operands and shapes. It notes which attributes have been read."""

    node: Node
    graph: Graph
    dtype: torch.dtype | None = None  # in which it computes, if that is not simply the type of its tensors
    example: Graph | None = None  # the graph at one size of input, since the lengths in `graph` may be symbols
    _read: set[str] = field(default_factory=set)

    @property
    def in_numbers(self) -> "Call":
        return replace(self, graph=self.example or self.graph)

    def get(self, name: str, default: Any = None) -> Any:
        """`default` is for an attribute to which ONNX gives none."""
        self._read.add(name)
        return self.node.attributes.get(name, self.node.defaults.get(name, default))

    def require(self, name: str, *allowed: Any) -> None:
        """The first of the `allowed` values is the attribute's default."""
        if self.get(name, allowed[0]) not in allowed:
            raise self.refusal(name)

    def refuse_unread(self, ignored: tuple[str, ...]) -> None:
        """An attribute that the operator has not read must be at its default, or be one that changes no value."""
        for name, value in self.node.attributes.items():
            if name not in (*self._read, *ignored) and value != self.node.defaults.get(name):
                raise self.refusal(name)

    def refusal(self, *names: str, also: str = "") -> NoProgram:
        settings = " and ".join(f"{name} {self.get(name)}" for name in names)
        return NoProgram(f"it uses {self.node.operator} with {settings}{also}, which the compiled engine lacks")

    def operand(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input that must be constant, as plain numbers. Older opsets have it as an attribute."""
        name = self.node.inputs[index] if index < len(self.node.inputs) else ""
        if name and name not in self.graph.constants:
            raise NoProgram(f"the shape or options of a {self.node.operator} depend on the image")
        return self.graph.constants[name].tolist() if name else self.get(attribute, default)

    def number(self, index: int, default: Any = None) -> Any:
        """A constant input of one value, which files give with or without an axis."""
        value = self.operand(index, default=default)
        return value[0] if isinstance(value, list) else value

    def shape(self, index: int = 0) -> Dims:
        name = self.node.inputs[index]
        return self.graph.shapes[name] if name in self.graph.shapes else self.graph.constants[name].shape

    @property
    def result(self) -> Dims:
        return self.graph.shapes[self.node.outputs[0]]

    def from_end(self, axis: int) -> int:
        return axis if axis < 0 else axis - len(self.shape())

    @property
    def axis(self) -> int:
        return self.from_end(self.get("axis"))

    @property
    def reduced_axes(self) -> list[int]:
        return [self.from_end(axis) for axis in self.operand(1, "axes") or range(len(self.shape()))]
