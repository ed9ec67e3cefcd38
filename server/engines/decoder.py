"""The compiled engine's DALI pipelines: from admitted files to pixels, GEOMETRY and targets."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dalidet.dali_pipeline import open_pipeline, start_with_full_batch
from dalidet.server.engines.network import Shape
from dalidet.server.link import Task

_REMEMBERED_SIZES = 50_000


class Decoder:
    """For one thread at a time.

    GEOMETRY depends on an image's size alone, and DALI takes longer over it than over a photo, so it is remembered.
    Release 1's repositories have one pipeline for both, which gives NCHW.
    """

    def __init__(self, task: Task) -> None:
        pixels, geometry, size = (
            Path(task.folder, "model.dali"),
            Path(task.folder, "geometry.dali"),
            task.max_batch_size,
        )
        self._pixels = open_pipeline(
            pixels.read_bytes(), batch_size=size, threads=task.threads, device_id=task.device_id
        )
        self._geometry = (
            open_pipeline(geometry.read_bytes(), batch_size=size, threads=1, device_id=None) if task.shapes_hw else None
        )
        self._known: dict[Shape, NDArray[np.float32]] = {}
        shape = start_with_full_batch(self._pixels)
        self.shapes_hw = tuple((height, width) for height, width in task.shapes_hw or [[*shape[1:]]])

    def decode(self, files: list[Any], sizes_hw: list[Shape]) -> tuple[torch.Tensor, NDArray[np.float32]]:
        """NHWC pixels, and GEOMETRY."""
        if self._geometry is None:
            pixels, found = self._pixels.run(IMAGE_FILE=files, SIZE=np.array(sizes_hw, np.int32))
            return torch.from_dlpack(pixels.as_tensor()).permute(0, 2, 3, 1), np.array(found.as_tensor())
        if len(self._known) > _REMEMBERED_SIZES:
            self._known.clear()
        if new := list({size_hw for size_hw in sizes_hw if size_hw not in self._known}):
            [found] = self._geometry.run(SIZE=np.array(new, np.int32))
            self._known.update(zip(new, np.array(found.as_tensor()), strict=True))
        geometry = np.array([self._known[size_hw] for size_hw in sizes_hw])
        resized_hw = np.rint(geometry[:, :2] * geometry[:, 3:1:-1]).astype(np.int32)
        [pixels] = self._pixels.run(IMAGE_FILE=files, SIZE=resized_hw)
        return torch.from_dlpack(pixels.as_tensor()), geometry


class Labeller:
    def __init__(self, task: Task) -> None:
        serialized = Path(task.folder, "labels.dali").read_bytes()
        self._pipeline = open_pipeline(serialized, batch_size=task.max_batch_size, threads=1, device_id=None)
        self._turn = threading.Lock()

    def decode(self, files: list[Any], sizes_hw: list[Shape]) -> NDArray[np.float32]:
        """One row for each file: TARGETS, then TARGET_COUNT."""
        with self._turn:
            outputs = self._pipeline.run(LABELS_FILE=files, SIZE=np.array(sizes_hw, np.int32))
        return np.hstack([np.asarray(one.as_tensor()).reshape(len(files), -1) for one in outputs], dtype=np.float32)
