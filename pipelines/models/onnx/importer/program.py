"""An ONNX file as a PyTorch program for the compiled engine, checked against ONNX Runtime."""

import numpy as np
import torch
from torch import Tensor, nn

from dalidet.builds.card import Card
from dalidet.nms import nms
from dalidet.nms.rotated import rotated_nms
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.pipelines.models.onnx.importer.analysis import Graph, analyse
from dalidet.pipelines.models.onnx.importer.check import Check
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.importer.operators import OPERATORS
from dalidet.pipelines.models.onnx.importer.sizes import Sizes
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.tasks import EXTRAS, PROTOTYPES, Chosen
from dalidet.pipelines.models.onnx.tasks.tensors import TensorFunctions
from dalidet.pipelines.models.onnx.wrapper import candidates_model
from dalidet.pipelines.tracing import export_program, finish, rows_at


class Import:
    """Raises `NoProgram` for a graph that PyTorch cannot run."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._model, self._names = candidates_model(file)
        self._graph = self._graph_at(file.inputs.canvas_hw)
        self.check = self._check_at(file.inputs.canvas_hw)

    def program(self, card: Card) -> torch.export.ExportedProgram:
        sizes = None
        if card.shapes_hw and self._file.stride:
            sizes = Sizes(self._graph_at, card.shapes_hw, self._file.stride)
            for shape_hw in card.shapes_hw[:-1]:
                self._check_at(shape_hw).require_agreement("fp32", sizes)
        network = Imported(self._graph, card.precision, sizes)
        return export_program(_Detector(network, self._names, self._file, card), card, sizes.stride if sizes else None)

    def _graph_at(self, shape_hw: tuple[int, int]) -> Graph:
        photo = photo_pixels(self._file.preprocessing, shape_hw)[0]
        return analyse(self._model, np.stack([photo] * (self._file.fixed_batch or 1)), OPERATORS)

    def _check_at(self, shape_hw: tuple[int, int]) -> Check:
        photos = photo_pixels(self._file.preprocessing, shape_hw)
        return Check(self._model, self._graph, photos, self._file.fixed_batch or 1)


class _Detector(nn.Module):
    def __init__(self, network: Imported, names: list[str], file: OnnxFile, card: Card) -> None:
        super().__init__()
        self.network, self.names = network, names
        self.settings, self.needs_nms, self.rows = file.settings, file.reading.needs_nms, card.max_detections
        self.task, self.card = file.task, card
        self.column_types = {column.name: getattr(torch, column.dtype) for column in card.columns}

    def forward(self, pixels: Tensor, geometry: Tensor) -> dict[str, Tensor]:
        values = dict(zip(self.names, self.network(pixels), strict=True))
        boxes, scores, classes = (values[name].float() for name in ("BOXES", "SCORES", "CLASSES"))
        if self.needs_nms:
            suppress, shapes = (rotated_nms, values[EXTRAS].float()) if self.task.name == "oriented" else (nms, boxes)
            chosen = suppress(shapes, scores, classes, self.settings.iou, self.settings.min_score, self.rows)
            real, chosen = chosen >= 0, chosen.clamp(min=0)
        else:
            best, chosen = scores.topk(min(self.rows, scores.shape[1]))  # a NaN comes first, and so shows
            real = ~(best <= 0)
        boxes, scores, classes = (rows_at(rows, chosen) for rows in (boxes, scores, classes))
        origins = rows_at(values["ORIGINS"], chosen) if "ORIGINS" in values else chosen
        columns = {name: rows_at(values[name], origins).to(dtype) for name, dtype in self.column_types.items()}
        if EXTRAS not in values:
            return finish(boxes, scores, classes, geometry, self.rows, real, columns)
        columns[EXTRAS] = rows_at(values[EXTRAS], chosen).float()
        outputs = finish(boxes, scores, classes, geometry, self.rows, real, columns)
        prototypes = values[PROTOTYPES].float() if PROTOTYPES in values else None
        given = Chosen(outputs["BOXES"], outputs["SCORES"], outputs.pop(EXTRAS), geometry, prototypes)
        return {**outputs, **self.task.finish(TensorFunctions(), given, self.card)}
