"""How an ONNX file's outputs become boxes.

One `Layout` describes any file. `exporters` lists the known ones, `matching` lays them over a file, `doubts` holds
them against its behaviour, and `in_graph` and `in_numpy` carry out the one that is chosen.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import OutputBoxFormat
from dalidet.builds.card import Activation, OnnxSettings
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.inputs import Inputs
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.tasks.ultralytics import FileTask
from dalidet.pipelines.models.onnx.writer import Value

Array = NDArray[Any]
Rows = TypeVar("Rows", Value, Array)


@dataclass(frozen=True)
class Readout:
    """What is known of a file before its outputs have a meaning."""

    arrays: Mapping[str, Array]  # from a run on photos, before their colours and scale are known
    batch: int  # of that run
    integers: frozenset[str]  # the outputs of such a type
    operators: frozenset[str]  # of the graph
    inputs: Inputs
    class_names: dict[int, str]
    metadata: Metadata
    settings: OnnxSettings  # as the recipe gives them
    task: FileTask = field(default_factory=FileTask)  # whose own outputs are not among `arrays`

    @property
    def canvas_hw(self) -> tuple[int, int]:
        return self.inputs.canvas_hw

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    @property
    def classes(self) -> int:
        return len(self.class_names)

    def shape(self, key: str, name: str) -> tuple[int, ...]:
        """Of the output `name`, which the recipe gives under `key`."""
        if name not in self.shapes:
            raise InputError(f"{key} is {name} in the recipe, but the outputs are {', '.join(self.shapes)}")
        return self.shapes[name]


class Part(NamedTuple):
    """Some columns of an output that is seen as a table, with a row for each box."""

    output: str
    start: int
    stop: int
    transposed: bool = False  # the output has its columns before its rows


Place = tuple[Part, ...]  # with several parts, the rows of each follow those of the last


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a file's boxes, scores and classes lie, and in which order and scale."""

    rows: int  # in the first run
    has_batch_axis: bool = True
    boxes: Place
    scores: Place  # one column if there are `classes`, and otherwise one for each class
    classes: Place = ()
    objectness: Place = ()  # multiplies the scores
    image: Place = ()  # the index in the batch
    count: str | None = None  # the output that says how many rows are detections
    box_format: OutputBoxFormat = "xyxy"
    coding: Literal["offsets", "distributions"] | None = None  # of boxes that are relative to their `cells`
    cells: Array = field(default_factory=lambda: np.zeros((0, 3)), compare=False)  # x and y in strides, and the stride
    activation: Activation | None = None
    class_ids: tuple[tuple[int, int], ...] = ()  # each column of `scores` that is reported, and its class
    pairs: int = 0  # how many pairs of a box and a class are candidates; with 0, each box has its best class

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(part.output for part in (*self.boxes, *self.scores, *self.classes)))

    @property
    def score_columns(self) -> int:
        return self.scores[0].stop - self.scores[0].start


class Candidates(NamedTuple, Generic[Rows]):
    """A row that is no detection has a score of 0 or less. All but `origins` are float32."""

    boxes: Rows  # (n, 4) on the canvas, in the layout's box format
    scores: Rows  # (n,)
    classes: Rows  # (n,)
    origins: Rows | None = None  # (n,): the index of each among the model's own boxes; None where they are those
