"""The reference for an ONNX file: the file as it is, with NumPy and Pillow around it."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

from dalidet.boxes import suppress
from dalidet.builds.card import Preprocessing
from dalidet.client.metrics.verdicts.verdict import Origin
from dalidet.client.verification.detection_stages import all_inside, clipped
from dalidet.client.verification.references.exported_shapes import shapes_of, suppress_rotated
from dalidet.client.verification.references.reference import Framed, InputShapes, Pixels, Reference, smallest_holding
from dalidet.data.shards.shapes import called
from dalidet.detections import Detections
from dalidet.pipelines.models.onnx.file import OnnxFile

Array = NDArray[Any]

_LETTERBOX = {"resize": "letterbox", "centred": True, "pad_level": 114, "antialias": False}
_ULTRALYTICS = {"yolo": _LETTERBOX, "yolo_end_to_end": _LETTERBOX, "rt_detr": {"resize": "stretch", "antialias": False}}


class OnnxReference(Reference):
    """An ONNX file has no preprocessing of its own. An Ultralytics export gets that of Ultralytics, unless
    `trust_recipe`; any other file gets what its recipe says. NMS keeps the model's own number of detections, or the
    build's `max_detections` if that is more.
    """

    def __init__(
        self, path: Path, file: OnnxFile, *, trust_recipe: bool, max_detections: int = 0, shapes_hw: InputShapes = ()
    ) -> None:
        self._shapes_hw = shapes_hw
        self._limit = max(file.max_detections, max_detections)
        self._file, self._settings, self.class_names = file, file.preprocessing, file.outputs.class_names
        own_names = file.outputs.metadata.literal("names")
        usual = _ULTRALYTICS.get(file.settings.head or "") if own_names and not trust_recipe else None
        if usual:
            self._settings = Preprocessing.model_validate({"canvas_hw": file.preprocessing.canvas_hw, **usual})
            pairs = own_names.items() if isinstance(own_names, dict) else enumerate(own_names)
            self.class_names = {int(number): str(name) for number, name in pairs}
        shared = (
            "that dalidet misreads the file's outputs"
            if usual
            else "a wrong head, resize or normalisation in the recipe"
        )
        self.task = file.task.name
        if self.task != "boxes":
            shared = f"that Ultralytics would read its {called([self.task])} in another way"
        self.origin = Origin(
            str(path),
            file.sha256,
            {"onnxruntime": onnxruntime.__version__, "pillow": version("pillow")},
            "as Ultralytics does it" if usual else "as the recipe says",
            runner="ONNX Runtime",
            cannot_show=f"what the export to ONNX lost. Only labels can show {shared}",
        )
        self.misreading = file.misreading
        level = self._settings.pad_level
        self.padding = np.zeros(3, np.float32) if level is None else self._normalise(np.full((1, 1, 3), level))[:, 0, 0]

    def takes(self, framed: Framed) -> bool:
        return self._file.inputs.has_free_size or framed.pixels.shape[1:] == self._settings.canvas_hw

    def prepare(self, image: Image.Image) -> Framed:
        assert self._settings.canvas_hw
        height, width = canvas_hw = self._settings.canvas_hw
        if self._settings.resize == "letterbox":
            ratio = min(height / image.height, width / image.width)
            whole = round if self._settings.rounding == "nearest" else lambda side: int(side + 1e-9)
            height, width = max(1, whole(image.height * ratio)), max(1, whole(image.width * ratio))
        canvas_hw = smallest_holding((height, width), [*self._shapes_hw, canvas_hw])
        offset = ((canvas_hw[1] - width) // 2, (canvas_hw[0] - height) // 2) if self._settings.centred else (0, 0)
        framed = Framed(np.tile(self.padding[:, None, None], canvas_hw), image.size[::-1], (height, width), offset)
        framed.pixels[:, *framed.region] = self.pixels_at(image, (height, width))
        return framed

    def pixels_at(self, image: Image.Image, size_hw: tuple[int, int]) -> Pixels:
        if self._settings.antialias:
            return self._normalise(np.asarray(image.resize(size_hw[::-1], Image.Resampling.BILINEAR)))
        rows = _two_taps(np.asarray(image), size_hw[0])
        return self._normalise(_two_taps(rows.swapaxes(0, 1), size_hw[1]).swapaxes(0, 1).round())

    def detect(self, framed: Framed) -> Detections:
        file = self._file
        arrays = file.run(framed.pixels)
        boxes, scores, classes, origins = file.candidates(arrays)
        order = np.argsort(-scores, kind="stable")
        order = order[scores[order] > (file.settings.min_score if file.reading.needs_nms else 0)]
        if file.reading.needs_nms and self.task == "oriented":
            [oriented] = file.task.outputs
            order = suppress_rotated(arrays[oriented][0], classes, order, file.settings.iou, self._limit)
        elif file.reading.needs_nms:
            order = suppress(boxes, classes, order, file.settings.iou, self._limit)
        found = Detections(framed.to_original(boxes), scores, classes.astype(np.int32), self.class_names)
        found, rows = clipped(found[order], framed.original_hw), order if origins is None else origins[order]
        shapes = shapes_of(file, arrays, rows, found.boxes_xyxy, framed)
        return all_inside(replace(found, shapes=shapes), framed.original_hw)

    def _normalise(self, rgb: Array) -> Pixels:
        settings = self._settings
        values = (rgb[..., ::-1] if settings.channels == "bgr" else rgb) / 255
        return np.asarray((values - settings.mean) / settings.std, np.float32).transpose(2, 0, 1)


def _two_taps(pixels: Array, size: int) -> Array:
    """OpenCV's INTER_LINEAR along the first axis."""
    at = ((np.arange(size) + 0.5) * len(pixels) / size - 0.5).clip(0, len(pixels) - 1)
    below, share = at.astype(int), (at % 1)[:, None, None]
    return np.asarray(pixels[below] * (1 - share) + pixels[np.minimum(below + 1, len(pixels) - 1)] * share)
