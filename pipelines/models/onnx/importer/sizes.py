"""Lets one imported graph take several sizes of input, so that it is exported and compiled only once.

The graph is analysed at each size. A length that differs between them becomes a formula, which PyTorch can trace, and a
constant that differs, such as a head's anchors, becomes a table with a row for each size.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.analysis import Dims, Graph


class _Length(NamedTuple):
    """`factor` times the input's lines of cells, its columns of cells or both, plus `extra`."""

    extra: int
    factor: int = 0
    axes: tuple[int, ...] = ()

    def at(self, cells_hw: Sequence[int]) -> int:
        length = self.factor
        for axis in self.axes:
            length = length * cells_hw[axis]
        return length + self.extra if self.extra else length


@dataclass(frozen=True)
class _Varying:
    """Stands in `Graph.constants` for one of the tables."""

    shape: Dims

    def tolist(self) -> Any:
        raise NoProgram("the options of one of its operators depend on the size of the input")


class Sizes:
    """`graph_at` analyses the graph for an input of that height and width. Raises `NoProgram` if no formula fits."""

    def __init__(
        self, graph_at: Callable[[tuple[int, int]], Graph], shapes_hw: Sequence[tuple[int, int]], stride: int
    ) -> None:
        self.stride = stride
        self.cells_hw = [(height // stride, width // stride) for height, width in shapes_hw]
        # Each shape has a side of the canvas, so one that has neither shows whether a length follows both sides.
        cells_hw = [*self.cells_hw, (self.cells_hw[-1][0] + 1, self.cells_hw[-1][1] + 2)]
        graphs = [graph_at((lines * stride, columns * stride)) for lines, columns in cells_hw]
        self.tables: dict[str, NDArray[Any]] = {}  # each row holds a constant's values, and then zeros
        shapes = {name: [graph.shapes[name] for graph in graphs] for name in graphs[0].shapes}
        for name in graphs[0].constants:
            first, *others = arrays = [graph.constants[name] for graph in graphs]
            if any(one.shape != first.shape or one.tobytes() != first.tobytes() for one in others):
                shapes[name], longest = [one.shape for one in arrays], max(one.size for one in arrays[:-1])
                self.tables[name] = np.stack([np.pad(one.ravel(), (0, longest - one.size)) for one in arrays[:-1]])
        if any(len({*map(len, each)}) > 1 for each in shapes.values()):
            raise NoProgram("the axes of one of its tensors depend on the size of the input")
        self._lengths = {
            name: [_formula(lengths, cells_hw) for lengths in zip(*each, strict=True)] for name, each in shapes.items()
        }

    def graph_for(self, graph: Graph, cells_hw: Sequence[int]) -> Graph:
        """`graph` for an input of this many cells. While it is traced, they are symbols."""
        length_of = functools.cache(lambda length: length.at(cells_hw))
        shapes = {name: tuple(map(length_of, lengths)) for name, lengths in self._lengths.items()}
        varying: dict[str, Any] = {name: _Varying(shapes.pop(name)) for name in self.tables}
        return replace(graph, shapes=shapes, constants=graph.constants | varying)


def _formula(lengths: Sequence[int], cells_hw: Sequence[tuple[int, int]]) -> _Length:
    if len(set(lengths)) == 1:
        return _Length(lengths[0])
    for axes in ((0,), (1,), (0, 1)):
        before, last = (_Length(0, 1, axes).at(cells) for cells in cells_hw[-2:])
        factor = (lengths[-1] - lengths[-2]) // (last - before)
        formula = _Length(lengths[-1] - factor * last, factor, axes)
        if [*map(formula.at, cells_hw)] == [*lengths]:
            return formula
    raise NoProgram("the length of one of its tensors is not in step with the size of the input")
