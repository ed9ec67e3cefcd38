"""The reference for an Ultralytics model: that package's own `predict`."""

import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from dalidet.builds.card import OnnxSettings, TaskName
from dalidet.client.metrics.verdicts.verdict import Origin
from dalidet.client.verification.detection_stages import all_inside
from dalidet.client.verification.references.reference import (
    Framed,
    InputShapes,
    Pixels,
    Reference,
    keypoints_of,
    smallest_holding,
)
from dalidet.detections import Detections
from dalidet.errors import InputError
from dalidet.hub import hash_files
from dalidet.machine import core_count
from dalidet.pipelines.models.onnx.file import USUAL_DETECTIONS, OnnxFile
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes
from dalidet.ultralytics_package import OFFLINE

_TASKS: dict[str, TaskName] = {"detect": "boxes", "segment": "masks", "pose": "keypoints", "obb": "oriented"}
_MASK_BYTES = 800_000_000  # `predict` holds a byte for each pixel and mask. Further masks are made on the canvas


@dataclass(frozen=True, kw_only=True)
class _Prepared(Framed):
    bgr: Any  # the picture itself, so that `predict` also does its own resizing and mapping back
    sizing: dict[str, Any]  # the options of `predict` that give it this shape


class UltralyticsReference(Reference):
    """It keeps the model's own number of detections, or the build's `max_detections` if that is more.

    With `shapes_hw`, it runs as it does by default, on the smallest rectangle that holds the picture. Where that is not
    among them, it is given the next larger one. Without them, it is given the whole canvas.
    """

    def __init__(
        self,
        path: Path,
        sha256: str,
        settings: OnnxSettings,
        *,
        kind: str,
        batch: int = 1,
        shapes_hw: InputShapes = (),
        **options: Any,
    ) -> None:
        ultralytics = _import_ultralytics()
        self._batch, self._shapes_hw = batch, shapes_hw
        self._options = options | {"conf": settings.min_score, "iou": settings.iou, "rect": False, "verbose": False}
        self._options["retina_masks"] = True
        try:
            with tempfile.TemporaryDirectory() as folder:  # it drops the apostrophes from a path
                (link := Path(folder, f"model{path.suffix.lower()}")).symlink_to(path.resolve())
                self._model = getattr(ultralytics, kind)(str(link))
                self._model.predict([np.zeros((32, 32, 3), np.uint8)] * batch, **self._options)
        except Exception as error:  # its errors share no base class
            raise InputError(f"Ultralytics cannot run {path}: {str(error).strip().partition(chr(10))[0]}") from None
        if self._model.task not in _TASKS:
            raise InputError(f"the task of {path} is {self._model.task}, not {' or '.join(_TASKS)}")
        self.task = _TASKS[self._model.task]
        self.class_names = dict(self._model.predictor.model.names)
        self._canvas_hw = list(self._model.predictor.imgsz)
        self._has_free_size = path.suffix.lower() == ".pt" or bool(self._model.predictor.model.dynamic)
        self.padding = np.full(3, 114 / 255, np.float32)
        is_export = path.suffix.lower() == ".onnx"
        self.origin = Origin(
            str(path),
            sha256,
            {"ultralytics": ultralytics.__version__},
            "as Ultralytics does it",
            runner="Ultralytics' predict",
            cannot_show=(
                "what the export to ONNX lost. For that, name the .pt file with --reference"
                if is_export
                else "what another imgsz would score, since it runs at the size of the build's canvas"
            ),
        )

    @classmethod
    def of_checkpoint(
        cls,
        path: Path,
        canvas_hw: tuple[int, int] | None,
        settings: OnnxSettings | None,
        max_detections: int = 0,
        shapes_hw: InputShapes = (),
    ) -> Self:
        if not path.is_file():  # Ultralytics would look for one of that name elsewhere
            raise InputError(f"there is no file {path}")
        size = {"imgsz": list(canvas_hw)} if canvas_hw else {}
        limit = max(USUAL_DETECTIONS, max_detections)
        return cls(
            path,
            hash_files([path]),
            settings or OnnxSettings(),
            kind="YOLO",
            batch=1,
            shapes_hw=shapes_hw,
            max_det=limit,
            **size,
        )

    @classmethod
    def of_export(cls, path: Path, file: OnnxFile, max_detections: int = 0, shapes_hw: InputShapes = ()) -> Self:
        is_rt_detr = file.settings.head == "rt_detr"
        if is_rt_detr and "head" not in file.outputs.metadata.entries:
            raise InputError(f"{path} is an older export of RT-DETR, which newer versions of Ultralytics misread")
        limit = max(file.max_detections, max_detections)
        options = {"imgsz": list(file.outputs.canvas_hw), "device": "cpu", "max_det": limit}
        kind = "RTDETR" if is_rt_detr else "YOLO"
        return cls(
            path, file.sha256, file.settings, kind=kind, batch=file.fixed_batch or 1, shapes_hw=shapes_hw, **options
        )

    def prepare(self, image: Image.Image) -> Framed:
        bgr = np.ascontiguousarray(np.asarray(image)[..., ::-1])
        sizing = self._sizing(bgr)
        canvas, white = self._padded([bgr, np.full_like(bgr, 255)], **sizing)
        lines, columns = (np.flatnonzero((white[..., 0] == 255).any(axis=axis)) for axis in (1, 0))
        offset_xy = (int(columns[0]), int(lines[0]))
        return _Prepared(
            _as_pixels(canvas[..., ::-1]),
            image.size[::-1],
            (len(lines), len(columns)),
            offset_xy,
            bgr=bgr,
            sizing=sizing,
        )

    def takes(self, framed: Framed) -> bool:
        return self._has_free_size or list(framed.pixels.shape[1:]) == self._canvas_hw

    def _sizing(self, bgr: Any) -> dict[str, Any]:
        if not self._shapes_hw:
            return {"imgsz": self._canvas_hw, "rect": False}
        default: dict[str, Any] = {"imgsz": self._canvas_hw, "rect": True}
        own_hw = self._padded([bgr], **default)[0].shape[:2]
        shape_hw = smallest_holding(own_hw, self._shapes_hw)
        return default if shape_hw == own_hw else {"imgsz": list(shape_hw), "rect": False}

    def _padded(self, pictures: list[Any], imgsz: list[int], rect: bool) -> Any:
        predictor = self._model.predictor  # each `predict` sets both again
        predictor.imgsz, predictor.args.rect = imgsz, rect
        return predictor.pre_transform(pictures)

    def pixels_at(self, image: Image.Image, size_hw: tuple[int, int]) -> Pixels:
        import cv2

        return _as_pixels(cv2.resize(np.asarray(image), size_hw[::-1], interpolation=cv2.INTER_LINEAR))

    def detect(self, framed: Framed) -> Detections:
        masks_that_fit = max(1, _MASK_BYTES // (self._batch * math.prod(framed.original_hw)))
        if not isinstance(framed, _Prepared):
            found = self._on_canvas(framed)
        elif self.task == "masks" and masks_that_fit < self._options["max_det"]:
            best, rest = self._predict(framed.bgr, max_det=masks_that_fit, **framed.sizing), self._on_canvas(framed)
            found = Detections.concatenate([best, rest[rest.scores < best.scores.min(initial=np.inf)]])
        else:
            found = self._predict(framed.bgr, **framed.sizing)
        return all_inside(found[np.argsort(-found.scores, kind="stable")], framed.original_hw)

    def _on_canvas(self, framed: Framed) -> Detections:
        canvas = (framed.pixels[::-1].transpose(1, 2, 0) * 255).round().clip(0, 255)
        size_hw = list(canvas.shape[:2]) if canvas.shape[:2] in self._shapes_hw else self._canvas_hw
        found, (scale, shift) = self._predict(np.ascontiguousarray(canvas, np.uint8), imgsz=size_hw), framed.way_back
        return found.moved(framed.original_hw, scale_xy=scale, shift_xy=shift)

    def _predict(self, bgr: Any, **options: Any) -> Detections:
        result = self._model.predict([bgr] * self._batch, **self._options | options)[0].cpu().numpy()
        rows = result.boxes if result.obb is None else result.obb
        boxes, scores = (np.array(column, np.float32) for column in (rows.xyxy, rows.conf))
        return Detections(boxes, scores, rows.cls.astype(np.int32), self.class_names, shapes=_shapes_in(result))


def _shapes_in(result: Any) -> Shapes:
    if result.obb is not None:
        return OrientedBoxes(np.array(result.obb.xywhr, np.float32))
    if result.keypoints is not None and len(result):
        return keypoints_of(result.keypoints.data)
    return NO_SHAPES if result.masks is None else Masks.from_pixels(result.masks.data)


def _as_pixels(rgb: Any) -> Pixels:
    return np.asarray(rgb.transpose(2, 0, 1) / 255, np.float32)


def _import_ultralytics() -> Any:
    """It changes the environment, and puts a function that installs packages in place of Pillow's `open`."""
    environment, pillow_open = dict(os.environ), Image.open
    os.environ.update(OFFLINE, OMP_NUM_THREADS=environment.get("OMP_NUM_THREADS", str(core_count())))
    try:
        import ultralytics
    finally:
        Image.open = pillow_open
        os.environ.clear()
        os.environ.update(environment)
    return ultralytics
