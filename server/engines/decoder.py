"""The compiled engine's DALI pipelines: from admitted files to pixels, GEOMETRY and targets."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali.tensors import TensorCPU

from dalidet.builds.dali_pipeline import WatchedPipeline, open_pipeline, start_with_full_batch
from dalidet.programs.network import ShapeHw
from dalidet.server.link import EngineTask, NamedArrays

_REMEMBERED_SIZES = 50_000


class Placer:
    """Remembers GEOMETRY, which depends on an image's size alone and takes DALI longer than a photo does."""

    def __init__(self, task: EngineTask) -> None:
        serialized = Path(task.folder, "geometry.dali").read_bytes()
        self._pipeline = open_pipeline(serialized, batch_size=task.max_batch_size, threads=1, device_id=None)
        self._known: dict[ShapeHw, NDArray[np.float32]] = {}

    def place(self, sizes_hw: list[ShapeHw]) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """GEOMETRY, and the sizes after resizing."""
        if len(self._known) > _REMEMBERED_SIZES:
            self._known.clear()
        if new := list({size_hw for size_hw in sizes_hw if size_hw not in self._known}):
            [found] = self._pipeline.run(SIZE=np.array(new, np.int32))
            self._known.update(zip(new, np.array(found.as_tensor()), strict=True))
        geometry = np.array([self._known[size_hw] for size_hw in sizes_hw])
        return geometry, np.rint(geometry[:, :2] * geometry[:, 3:1:-1]).astype(np.int32)


class Decoder:
    """For one thread at a time."""

    def __init__(self, task: EngineTask) -> None:
        serialized = Path(task.folder, "model.dali").read_bytes()
        self._pixels = WatchedPipeline(
            serialized, batch_size=task.max_batch_size, threads=task.threads, device_id=task.device_id
        )
        self._placer = Placer(task)
        start_with_full_batch(self._pixels)

    def decode(self, files: list[Any], sizes_hw: list[ShapeHw]) -> tuple[torch.Tensor, NDArray[np.float32]]:
        """NHWC pixels, and GEOMETRY."""
        geometry, resized_hw = self._placer.place(sizes_hw)
        # Held here, or DALI's own thread would wait for Python's lock to give up each file.
        lent = [TensorCPU(file) for file in files]
        [pixels] = self._pixels.run(IMAGE_FILE=lent, SIZE=resized_hw)
        return torch.from_dlpack(pixels.as_tensor()), geometry


class Labeller:
    def __init__(self, task: EngineTask) -> None:
        serialized = Path(task.folder, "labels.dali").read_bytes()
        self._pipeline = open_pipeline(serialized, batch_size=task.max_batch_size, threads=1, device_id=None)
        self._turn = threading.Lock()

    def decode(self, files: list[Any], sizes_hw: list[ShapeHw]) -> NamedArrays:
        with self._turn:
            targets, counts = self._pipeline.run(LABELS_FILE=files, SIZE=np.array(sizes_hw, np.int32))
        return {"TARGETS": np.array(targets.as_tensor()), "TARGET_COUNT": np.array(counts.as_tensor())}
