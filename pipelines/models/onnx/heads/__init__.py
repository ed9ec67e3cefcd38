"""How an ONNX file's outputs become boxes. A module here that defines `HEAD` adds one, under the module's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from dalidet.boxes import BoxFormat
from dalidet.builds.card import OnnxSettings
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.writer import Value, Writer

Array = NDArray[Any]
Rows = TypeVar("Rows", Value, Array)

ULTRALYTICS = {"resize": "letterbox", "centred": True, "pad_level": 114, "antialias": False}


@dataclass(frozen=True)
class Readout:
    """What is known of a file's outputs."""

    arrays: Mapping[str, Array]  # from a run on photos, before their colours and scale are known
    batch: int  # of that run
    canvas_hw: tuple[int, int]
    class_names: dict[int, str]
    metadata: Metadata
    settings: OnnxSettings

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def columns(self) -> int | None:
        """The length of a row, if the main output holds rows for each image."""
        shape = self.shape("output", self.main)
        return shape[2] if len(shape) == 3 and shape[0] == self.batch else None

    @property
    def main(self) -> str:
        """The output of a head that has one."""
        return self.settings.output or next(iter(self.shapes))

    def shape(self, key: str, name: str) -> tuple[int, ...]:
        """Of the output `name`, which the recipe gives under `key`."""
        if name not in self.shapes:
            raise InputError(f"{key} is {name} in the recipe, but the outputs are {', '.join(self.shapes)}")
        return self.shapes[name]


class Candidates(NamedTuple, Generic[Rows]):
    """A row that is no detection has a score of 0 or less. All but `origins` are float32."""

    boxes: Rows  # (n, 4) on the canvas, in the head's box format
    scores: Rows  # (n,)
    classes: Rows  # (n,)
    origins: Rows | None = None  # (n,): the index of each among the model's own boxes; None where they are those
    model_boxes: int = 0  # how many of those there are, if there are `origins`


def listed_columns(_: Writer, outputs: Readout, values: Mapping[str, Value]) -> dict[str, Value]:
    """The file's outputs that the recipe gives as `columns`."""
    for name, output in outputs.settings.columns.items():
        outputs.shape(f"columns.{name}", output)  # raises if there is none
    return {name: values[output] for name, output in outputs.settings.columns.items()}


@dataclass(frozen=True)
class Head:
    takes: Callable[[Readout], str]  # the shapes that it reads, for a message
    fits: Callable[[Readout], bool]
    write: Callable[[Writer, Readout, Mapping[str, Value]], Candidates[Value]]  # ONNX nodes, with a batch axis
    compute: Callable[[Readout, Mapping[str, Array]], Candidates[Array]]  # the same in NumPy for one image, for verify
    # What else it says of each of the model's own boxes: by name, (B, boxes, ...) of any type.
    columns: Callable[[Writer, Readout, Mapping[str, Value]], dict[str, Value]] = listed_columns
    box_format: BoxFormat | None = None  # None where it is the file's own choice; corners are then assumed
    needs_nms: bool = False
    rows_may_vary: bool = False  # with the image, so that no run shows how many there can be
    settle: Callable[[Readout], Mapping[str, object]] = lambda outputs: {"output": outputs.main}  # settings it chooses
    recognises: Callable[[Readout], bool] = lambda _: False  # by the values, where several heads fit
    doubt: Callable[[Readout], str | None] = lambda _: None  # why outputs that fit are not its own
    preprocessing: Mapping[str, object] = field(default_factory=dict)  # unless the recipe says otherwise
