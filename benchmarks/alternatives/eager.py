"""The usual way to run the checkpoint: its own image processor and eager PyTorch, with the easy speed-ups on."""

import io
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image


def open_detector(checkpoint: str, device: str) -> Callable[[list[bytes]], list[NDArray[np.float32]]]:
    if not checkpoint.endswith(".pt"):
        return EagerDetector(checkpoint, device)
    from ultralytics_predict import UltralyticsDetector

    return UltralyticsDetector(checkpoint, device)


class EagerDetector:
    def __init__(self, checkpoint: str, device: str) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self._device = device
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._processor = AutoImageProcessor.from_pretrained(checkpoint)
        self._model = AutoModelForObjectDetection.from_pretrained(checkpoint, dtype=self._dtype).to(device)
        if device != "cpu":
            self._model.to(memory_format=torch.channels_last)
            torch.set_num_threads(1)
            # cuDNN's attention compiles a kernel for each new shape, and here nearly every batch has one.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @torch.inference_mode()
    def __call__(self, files: list[bytes]) -> list[NDArray[np.float32]]:
        """For each file, rows of x1, y1, x2, y2, score and class, best first."""
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        inputs = self._processor(images=images, return_tensors="pt", device=self._device).to(self._device)
        outputs = self._model(pixel_values=inputs["pixel_values"].to(self._dtype), pixel_mask=inputs.get("pixel_mask"))
        outputs.logits, outputs.pred_boxes = outputs.logits.float().cpu(), outputs.pred_boxes.float().cpu()
        found = self._processor.post_process_object_detection(outputs, 0.0, [image.size[::-1] for image in images])
        rows = [torch.column_stack([one["boxes"], one["scores"], one["labels"]]) for one in found]
        return [table[table[:, 4].argsort(descending=True)[:100]].numpy() for table in rows]
