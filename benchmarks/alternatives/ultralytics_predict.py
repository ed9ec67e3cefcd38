"""The usual way to run a YOLO: Ultralytics' own `predict`, in half precision, on what OpenCV decodes."""

import os

os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false")

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from ultralytics import YOLO
from ultralytics.engine.results import Results


class UltralyticsDetector:
    def __init__(self, checkpoint: str, device: str) -> None:
        self._model = YOLO(checkpoint)
        # Its own threshold, which leaves its NMS less work than dalidet's has.
        # A square canvas, since cuDNN plans anew for each shape of batch.
        self._options = {"device": device, "rect": False, "verbose": False}
        self._options |= {} if device == "cpu" else {"quantize": 16}
        self._options |= {"nms": False} if getattr(self._model.model, "end2end", False) else {}
        self._model.predict(np.zeros((64, 64, 3), np.uint8), **self._options)
        torch.set_num_threads(1)
        cv2.setNumThreads(1)

    def __call__(self, files: list[bytes]) -> list[NDArray[np.float32]]:
        """For each file, rows of x1, y1, x2, y2, score and class, best first. Any shapes are made, but not sent."""
        images = [cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR) for file in files]
        results = self._model.predict(images, **self._options)
        return [_rows_of(found).float().cpu().numpy() for found in results]


def _rows_of(found: Results) -> torch.Tensor:
    return found.boxes.data if found.obb is None else torch.column_stack([found.obb.xyxy, found.obb.data[:, -2:]])
