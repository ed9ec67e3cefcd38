"""Where models come from. A module or package here that defines `OPENER` adds a source."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dalidet.builds.card import Card, Column, OnnxSettings, Precision, Preprocessing, Skeleton, TaskName
from dalidet.pipelines.recipe import Recipe
from dalidet.plugins import definitions

if TYPE_CHECKING:
    from torch.export import ExportedProgram

STRIDE = 32  # of the coarsest feature map


def in_whole_cells(size_hw: Sequence[int], stride: int = STRIDE) -> tuple[int, int]:
    """Each side rounded up to the stride, and to two cells at least, since an export takes a length of 1 for fixed."""
    height, width = (max(2, math.ceil(side / stride)) * stride for side in size_hw)
    return height, width


class NoProgram(Exception):
    """The model cannot run in PyTorch; the message says why."""


@dataclass(frozen=True, kw_only=True)
class ModelSource(ABC):
    """The model that a recipe names. Both exports go from PIXELS and GEOMETRY to boxes in the original image."""

    name: str  # a Hugging Face id, or an absolute path
    weights_sha256: str
    class_names: dict[int, str]
    preprocessing: Preprocessing  # with the recipe's choices made
    max_detections: int  # that its own library keeps of an image
    finds_more: bool  # whether a higher limit would give more
    libraries: tuple[str, ...]  # whose versions the export depends on
    definition: str = ""  # whatever else it depends on, such as a config file
    onnx: OnnxSettings | None = None
    columns: tuple[Column, ...] = ()
    task: TaskName = "boxes"
    skeleton: Skeleton | None = None
    masks_padding: bool = False  # so that any amount of it will do
    stride: int | None = None  # where it is meant to run on the smallest rectangle of such cells that holds the image
    own_precision: Precision | None = None  # of a file's input, where the ONNX engine cannot change it

    def check_program(self, precision: Precision) -> None:  # noqa: B027
        """Raises `NoProgram` if `program` would fail, or give other answers than the model does."""

    def runs_on(self, shape_hw: tuple[int, int]) -> bool:
        """Whether the network takes an input of this height and width, which are multiples of `stride`."""
        return True

    def onnx_batch_size(self, usual: int, wanted: int | None) -> int:
        """For `save_onnx`'s model, which must give an image the same answer alone and in a batch."""
        return wanted or usual

    @abstractmethod
    def save_onnx(self, card: Card, path: Path) -> None: ...

    @abstractmethod
    def program(self, card: Card) -> "ExportedProgram": ...


@dataclass(frozen=True)
class Opener:
    suffix: str  # of the `model` values that it takes; the longest that fits wins
    open: Callable[[Recipe], ModelSource]


def open_source(recipe: Recipe) -> ModelSource:
    openers: list[Opener] = list(definitions(__name__, "OPENER").values())
    fitting = [opener for opener in openers if recipe.model.lower().endswith(opener.suffix)]
    return max(fitting, key=lambda opener: len(opener.suffix)).open(recipe)
