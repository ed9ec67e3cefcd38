"""An ONNX file as the source of a build."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from dalidet.card import Card, Precision
from dalidet.pipelines.models import Source
from dalidet.pipelines.models.onnx.file import OnnxFile, dtype_of, open_onnx
from dalidet.pipelines.models.onnx.wrapper import wrap
from dalidet.pipelines.recipe import Recipe

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from dalidet.pipelines.models.onnx.program import Import


@dataclass(frozen=True, kw_only=True)
class OnnxSource(Source):
    file: OnnxFile

    def check_program(self, precision: Precision) -> None:
        self._import.check(precision)

    def save_onnx(self, card: Card, path: Path) -> None:
        onnx.save(wrap(self.file, card), path)

    def program(self, card: Card) -> "ExportedProgram":
        return self._import.program(card)

    @functools.cached_property
    def _import(self) -> "Import":
        from dalidet.pipelines.models.onnx.program import Import  # late: the ONNX engine needs no PyTorch

        return Import(self.file)


def open_file(recipe: Recipe) -> OnnxSource:
    path = Path(recipe.model).expanduser().resolve()
    file = open_onnx(path, recipe)
    return OnnxSource(
        name=str(path),
        weights_sha256=file.sha256,
        class_names=file.class_names,
        preprocessing=file.preprocessing,
        libraries=("onnx",),
        onnx=file.settings,
        own_precision="fp16" if dtype_of(file.image_input) == np.float16 else "fp32",
        fixed_batch=file.fixed_batch,
        file=file,
    )
