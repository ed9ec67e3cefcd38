"""The compiled engine: the network as one CUDA graph for each shape and each of a few batch sizes."""

import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dalidet.programs.network import BatchLayout, ShapeHw
from dalidet.server.engines.cache import Tell, open_network
from dalidet.server.link import NamedArrays


@dataclass(frozen=True)
class RunningBatch:
    """A batch that the GPU may still be working on."""

    rows: Tensor  # bytes: a record for each image, so that one transfer carries every output
    record: np.dtype[Any]
    finished: torch.cuda.Event | None
    inputs: object = None  # their owner may reuse the memory once this is dropped

    def result(self) -> NamedArrays:
        """The detector's outputs. Any thread may wait here."""
        if self.finished:
            self.finished.synchronize()
        records = self.rows.numpy().view(self.record)[:, 0]
        return {name: records[name] for name in self.record.names or ()}


class CompiledEngine:
    """Runs batches in the order of their launches, on its own CUDA stream. Without a GPU it runs them at once."""

    def __init__(self, path: Path, layout: BatchLayout, device: torch.device, tell: Tell) -> None:
        self.layout = layout
        self.batch_sizes = {shape: layout.batch_sizes(shape) for shape in layout.shapes_hw}
        self._network, dtype = open_network(path, layout, device, tell)
        largest = layout.blocks(layout.max_batch_size, layout.shapes_hw[-1])
        self._pixels = torch.zeros(math.prod(largest), dtype=dtype, device=device)
        self._geometry = torch.ones((layout.max_batch_size, 6), device=device)
        self._graphs: dict[tuple[int, ShapeHw], torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._turn = threading.Lock()

    def use_on_this_thread(self) -> None:
        """Any thread but the one that made the engine calls this before its first launch."""
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def launch(self, images: Tensor, geometry: NDArray[Any], shape_hw: ShapeHw) -> RunningBatch:
        """Queues the `shape_hw` of NHWC `images` that holds their pictures behind the last batch. Returns at once."""
        rows, (height, width) = len(geometry), shape_hw
        # That is the middle of the canvas, or its top left where pictures have no offset.
        left = min(int(geometry[0, 4]), (images.shape[2] - width) // 2)
        top = min(int(geometry[0, 5]), (images.shape[1] - height) // 2)
        geometry = geometry - np.array([0, 0, 0, 0, left, top], geometry.dtype)
        with self._turn:
            pixels = self._blocks(rows, shape_hw).view(rows, height, width, 3)
            pixels.copy_(images[:, top : top + height, left : left + width])
            if not self._graphs:
                self._geometry[:rows] = torch.from_numpy(geometry)
                return RunningBatch(*self._forward(rows, shape_hw), None)
            self._geometry[:rows].copy_(torch.from_numpy(geometry).pin_memory(), non_blocking=True)
            self._graphs[next(size for size in self.batch_sizes[shape_hw] if size >= rows), shape_hw].replay()
            on_host = self._answers[:rows].to("cpu", non_blocking=True)
            # A lone image is awaited by spinning, which ends sooner than a sleep does.
            finished = torch.cuda.Event(blocking=rows > 1)  # type: ignore[no-untyped-call]
            finished.record()
        return RunningBatch(on_host, self._record, finished, images)

    def _blocks(self, images: int, shape_hw: ShapeHw) -> Tensor:
        shape = self.layout.blocks(images, shape_hw)
        return self._pixels[: math.prod(shape)].view(shape)

    @torch.no_grad()
    def _forward(self, images: int, shape_hw: ShapeHw) -> tuple[Tensor, np.dtype[Any]]:
        """The outputs as a row of bytes for each image, and the type that reads such a row."""
        outputs = self._network(self._blocks(images, shape_hw), self._geometry[:images])
        fields = [(name, str(one.dtype).removeprefix("torch."), tuple(one.shape[1:])) for name, one in outputs.items()]
        return torch.cat([_bytes_of(one) for one in outputs.values()], 1), np.dtype(fields)

    def capture(self) -> None:
        """Call this before the first launch. The largest batch goes first, so that the others fit in its memory."""
        if self._stream is None:
            return
        batches = [(size, shape) for shape, sizes in self.batch_sizes.items() for size in sizes]
        batches.sort(key=lambda batch: batch[0] * math.prod(batch[1]), reverse=True)
        torch.cuda.synchronize()
        self.use_on_this_thread()
        for batch in batches:
            rows, self._record = self._forward(*batch)  # cuDNN plans each shape on first sight, which a capture forbids
        self._answers = rows.new_empty(
            (self.layout.max_batch_size, rows.shape[1])
        )  # outside the pool, to keep it whole
        del rows
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        for size, shape in batches:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            self._answers[:size] = self._forward(size, shape)[0]
            graph.capture_end()
            graph.replay()  # a graph's first launch uploads it
            self._graphs[size, shape] = graph
        torch.cuda.synchronize()


def _bytes_of(output: Tensor) -> Tensor:
    """(B, bytes). An axis of length 1 may have any stride, which a view as another type would refuse."""
    flat = output.contiguous().as_strided([output.numel()], [1])
    return flat.view(torch.uint8).view(len(output), -1)
