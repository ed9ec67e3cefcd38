"""Our compiled detector with DALI swapped for the quickest CPU preprocessing we could write.

Threads in the engine's own process decode with libjpeg-turbo and resize with PyTorch's AVX2 kernel, neither of
which holds the GIL. Only 8-bit pixels cross to the GPU, which pads and normalises them.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_jpeg

from dalidet.admit.shrink import resized_size
from dalidet.builds.card import Preprocessing
from dalidet.server.engines import service
from dalidet.server.engines.decoder import Decoder
from dalidet.server.link import EngineTask


class CpuDecoder(Decoder):
    def __init__(self, task: EngineTask) -> None:
        self.task = task
        self._settings = Preprocessing.model_validate_json(os.environ["PREPROCESSING"])
        # The lane for JPEGs has two decoders.
        self._threads = ThreadPoolExecutor(
            int(os.environ["THREADS"]) // 2, initializer=lambda: torch.set_num_threads(1)
        )
        self._device = "cpu" if self.task.device_id is None else f"cuda:{self.task.device_id}"
        pixels = torch.zeros(
            1, device=self._device, dtype=torch.float32 if self.task.device_id is None else torch.float16
        )
        mean, std = (torch.tensor(values) for values in (self._settings.mean, self._settings.std))
        self._gain, self._bias = (1 / (255 * std)).to(pixels), (-mean / std).to(pixels)
        level = self._settings.pad_level
        self._padding = self._bias * 0 if level is None else level * self._gain + self._bias

    def decode(self, files: list[Any], sizes_hw: Any) -> tuple[torch.Tensor, Any]:
        prepared = self._threads.map(self._decode_and_resize, files)
        canvases, geometry = self._padding.repeat(len(files), *self._settings.canvas_hw, 1), []
        for canvas, (resized, row) in zip(canvases, prepared, strict=True):
            (height, width, _), (left, top) = resized.shape, row[4:]
            content = canvas[top : top + height, left : left + width]
            torch.addcmul(self._bias, resized.to(self._device, non_blocking=True), self._gain, out=content)
            geometry.append(row)
        return canvases, np.array(geometry, np.float32)

    def _decode_and_resize(self, file: Any) -> tuple[torch.Tensor, list[float]]:
        image = decode_jpeg(torch.from_numpy(file), ImageReadMode.RGB)
        size_hw = np.array(image.shape[1:])
        new_hw = np.array(resized_size(image.shape[1:], self._settings.model_dump()))
        batch = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # strides that the AVX2 kernel recognises
        resized = torch.nn.functional.interpolate(
            batch, new_hw.tolist(), mode="bilinear", antialias=self._settings.antialias
        )
        pixels = resized[0].permute(1, 2, 0)
        offset_xy = ((self._settings.canvas_hw - new_hw) // 2 * self._settings.centred)[::-1].tolist()
        return pixels if self.task.device_id is None else pixels.pin_memory(), [
            *size_hw,
            *(new_hw / size_hw)[::-1],
            *offset_xy,
        ]


if __name__ == "__main__":
    service.main(CpuDecoder)
