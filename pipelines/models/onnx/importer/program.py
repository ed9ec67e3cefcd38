"""An ONNX file as a PyTorch program for the compiled engine, checked against ONNX Runtime."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dalidet.builds.card import Card, Precision
from dalidet.nms import nms
from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.pipelines.models.onnx.heads import Array, Candidates
from dalidet.pipelines.models.onnx.importer.analysis import analyse
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.importer.operators import OPERATORS
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.models.onnx.wrapper import candidates_model
from dalidet.pipelines.tracing import export_program, finish, rows_at

_COMPARED = 20  # the best candidates of each photo, at most


class _Tolerance(NamedTuple):
    score: float
    edge: float  # as a share of the canvas's long side
    share: float  # of the candidates that must agree, since near ties may fall either way in a top-k
    min_score: float  # of those compared, but for the best


_TOLERANCES = {"fp32": _Tolerance(1e-3, 5e-4, 0.9, 0.0), "fp16": _Tolerance(0.03, 0.01, 0.75, 0.25)}


class Import:
    """Raises `NoProgram` for a graph that PyTorch cannot run."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._pixels = file, photo_pixels(file.preprocessing)
        model, self._names = candidates_model(file)
        batches = [np.stack([photo] * (file.fixed_batch or 1)) for photo in self._pixels]
        self._graph = analyse(model, batches[0], OPERATORS)
        session = open_session(model)
        self._expected = [Candidates(*(rows[0] for rows in session.run(None, {"PIXELS": one})[:3])) for one in batches]

    def check(self, precision: Precision) -> None:
        """Raises `NoProgram` unless both photos, in one batch, give what ONNX Runtime gives for each alone."""
        try:
            with torch.no_grad(), _SumsInFp32():
                outputs = Imported(self._graph, precision)(torch.from_numpy(self._pixels))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise NoProgram(f"it does not run in PyTorch ({str(error).splitlines()[0]})") from None
        file_is_half = any(weight.data_type == weight.FLOAT16 for weight in self._file.model.graph.initializer)
        tolerance = _TOLERANCES["fp16" if file_is_half else precision]
        for index, expected in enumerate(self._expected):
            found = Candidates(*(rows[index].float().numpy() for rows in outputs[:3]))
            share = _share_matched(found, expected, tolerance, max(self._pixels.shape[2:]))
            if share < tolerance.share:
                raise NoProgram(f"in {precision}, PyTorch gives only {share:.0%} of ONNX Runtime's best boxes")

    def program(self, card: Card) -> torch.export.ExportedProgram:
        return export_program(_Detector(Imported(self._graph, card.precision), self._names, self._file, card), card)


class _SumsInFp32(TorchFunctionMode):
    """fp16 layers add up in fp32 and round once, as on a GPU. Most CPUs would take minutes over them otherwise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("conv2d", "conv_transpose2d", "linear", "matmul"):
            widened = (one.float() if isinstance(one, Tensor) else one for one in args)
            return function(*widened, **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _share_matched(found: Candidates[Array], expected: Candidates[Array], tolerance: _Tolerance, side: int) -> float:
    """Of the best `expected` candidates, those with a twin. Classes do not count where every class scores near 0."""
    best = np.argsort(-np.nan_to_num(expected.scores, nan=np.inf), kind="stable")[:_COMPARED]
    best = best[: max(1, int((expected.scores >= tolerance.min_score).sum()))]
    boxes, scores, classes = (rows[best, None] for rows in expected[:3])
    twins = (
        np.isclose(found.boxes, boxes, rtol=0, atol=tolerance.edge * side, equal_nan=True).all(axis=2)
        & np.isclose(found.scores, scores, rtol=0, atol=tolerance.score, equal_nan=True)
        & ((found.classes == classes) | ~(scores > tolerance.score))
    )
    invents_nan = np.isnan(found.scores).any() and not np.isnan(expected.scores).any()
    return 0.0 if invents_nan else float(twins.any(axis=1).mean())


class _Detector(nn.Module):
    def __init__(self, network: Imported, names: list[str], file: OnnxFile, card: Card) -> None:
        super().__init__()
        self.network, self.names = network, names
        self.settings, self.needs_nms, self.rows = file.settings, file.head.needs_nms, card.max_detections
        self.column_types = {column.name: getattr(torch, column.dtype) for column in card.columns}

    def forward(self, pixels: Tensor, geometry: Tensor) -> dict[str, Tensor]:
        values = dict(zip(self.names, self.network(pixels), strict=True))
        boxes, scores, classes = (values[name].float() for name in ("BOXES", "SCORES", "CLASSES"))
        if self.needs_nms:
            chosen = nms(boxes, scores, classes, self.settings.iou, self.settings.min_score, self.rows)
            real, chosen = chosen >= 0, chosen.clamp(min=0)
        else:
            best, chosen = scores.topk(min(self.rows, scores.shape[1]))  # a NaN comes first, and so shows
            real = ~(best <= 0)
        boxes, scores, classes = (rows_at(rows, chosen) for rows in (boxes, scores, classes))
        origins = rows_at(values["ORIGINS"], chosen) if "ORIGINS" in values else chosen
        columns = {name: rows_at(values[name], origins).to(dtype) for name, dtype in self.column_types.items()}
        return finish(boxes, scores, classes, geometry, self.rows, real, columns)
