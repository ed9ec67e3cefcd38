"""An ONNX file as the source of a build."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from dalidet.builds.card import Card, Precision
from dalidet.errors import InputError
from dalidet.pipelines.models import ModelSource
from dalidet.pipelines.models.onnx.file import OnnxFile, open_onnx
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.review import review
from dalidet.pipelines.models.onnx.session import SessionRunner
from dalidet.pipelines.models.onnx.wrapper import candidates_model, columns_of, wrap
from dalidet.pipelines.recipe import Recipe

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from dalidet.pipelines.models.onnx.importer.program import Import

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class OnnxSource(ModelSource):
    file: OnnxFile

    def check_program(self, precision: Precision) -> None:
        self._import.check.require_agreement(precision)

    def runs_on(self, shape_hw: tuple[int, int]) -> bool:
        try:
            self._run_to_candidates(photo_pixels(self.preprocessing, shape_hw)[:1])
        except InputError:
            return False
        return True

    def onnx_batch_size(self, usual: int, wanted: int | None) -> int:
        file = self.file
        if file.fixed_batch and (wanted or 1) > file.fixed_batch:
            raise InputError(f"the model's input has a fixed batch of {file.fixed_batch}, not {wanted}")
        size = wanted or file.fixed_batch or usual
        if size == 1 or not file.settings.probe:
            return size
        if size > (unrolled := file.outputs.metadata.unrolled_batch or size) > 1 and not wanted:
            size = unrolled
        if size > unrolled:
            fault: str | None = (
                f"with nms=True, an export leaves every image of a batch after number {unrolled} unanswered"
            )
        elif wanted or file.probe.sees_something or file.outputs.metadata.has_nms:
            fault = file.probe.batch_fault(file.fixed_batch or size)
        else:
            fault = (
                "it finds nothing in two test photos, so larger ones could not be checked; max_batch_size allows them"
            )
        if fault and wanted:
            raise InputError(f"{self.name}: {fault}; leave out max_batch_size, or set probe = false under [onnx]")
        if fault:
            log.warning("%s gets batches of 1, which are slower on a GPU: %s", self.name, fault)
        return 1 if fault else size

    def save_onnx(self, card: Card, path: Path) -> None:
        onnx.save(wrap(self.file, card), path)

    def program(self, card: Card) -> "ExportedProgram":
        return self._import.program(card)

    @functools.cached_property
    def _run_to_candidates(self) -> SessionRunner:
        return SessionRunner(candidates_model(self.file)[0], lambda pixels: {"PIXELS": pixels})

    @functools.cached_property
    def _import(self) -> "Import":
        from dalidet.pipelines.models.onnx.importer.program import Import  # late: the ONNX engine needs no PyTorch

        return Import(self.file)


def open_file(recipe: Recipe) -> OnnxSource:
    path = Path(recipe.model).expanduser().resolve()
    return source_of(open_onnx(path, recipe), recipe, path)


def source_of(file: OnnxFile, recipe: Recipe, path: Path) -> OnnxSource:
    review(file, recipe, path)
    return OnnxSource(
        name=str(path),
        weights_sha256=file.sha256,
        class_names=file.outputs.class_names,
        max_detections=file.max_detections,
        finds_more=file.reading.needs_nms or file.reading.rows_may_vary,
        preprocessing=file.preprocessing,
        libraries=("onnx",),
        onnx=file.settings,
        columns=columns_of(file),
        task=file.task.name,
        skeleton=file.task.skeleton,
        stride=file.stride,
        own_precision="fp16" if file.inputs.dtype == np.float16 else "fp32",
        file=file,
    )
