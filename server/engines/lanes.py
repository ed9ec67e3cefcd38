"""The way of an image through the compiled engine: it waits for a batch, is decoded, and is run.

On a GPU there are two lanes, so that baseline JPEGs share no batch with the files that the CPU must decode.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.machine import core_count, gpu_count
from dalidet.migrations.repository import CombinedDecoder
from dalidet.programs.network import ShapeHw
from dalidet.server.engines.compiled import CompiledEngine, RunningBatch
from dalidet.server.engines.decoder import Decoder
from dalidet.server.engines.waiting import Activity, WaitingRoom
from dalidet.server.isolation import isolating
from dalidet.server.link import EngineTask, Link

_DECODERS = 2  # of a lane on a GPU: one parses its files while the other's are decoded
_BATCHES_PER_DECODER = 2  # under way
_FILES_PER_THREAD = 4  # of a full batch. More threads would gain little, and each takes GPU memory


class WaitingImage(NamedTuple):
    file: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    size_hw: tuple[int, int]
    link: Link
    number: int


Answer = Callable[[list[WaitingImage], RunningBatch | Exception], None]
_Launches = list[tuple[list[WaitingImage], RunningBatch | Exception]]


def lane_tasks(task: EngineTask) -> list[list[EngineTask]]:
    """What each decoder of each lane is opened with. The first lane is for baseline JPEGs, the last for the rest."""
    if task.device_id is None:
        return [[task]]
    threads = min(core_count() // (gpu_count() * _DECODERS), task.max_batch_size // _FILES_PER_THREAD)
    return [[task] * _DECODERS, [replace(task, threads=max(1, threads))] * _DECODERS]


class Lane:
    def __init__(
        self, engine: CompiledEngine, decoders: Sequence[Decoder | CombinedDecoder], activity: Activity, answer: Answer
    ) -> None:
        self._engine, self._answer = engine, answer
        self._room: WaitingRoom[ShapeHw, WaitingImage] = WaitingRoom(
            engine.batch_sizes, _BATCHES_PER_DECODER * len(decoders), activity, _pixels_of
        )
        self._finisher = ThreadPoolExecutor(1)
        self._decoders: queue.LifoQueue[Decoder | CombinedDecoder] = queue.LifoQueue()
        for decoder in decoders:
            self._decoders.put(decoder)
            threading.Thread(target=self._start_batches, daemon=True).start()

    def add(self, images: list[tuple[ShapeHw, WaitingImage]], *, may_block: bool) -> None:
        """If it `may_block`, an idle lane runs the one image on this thread, since waking two takes as long."""
        if may_block and self._room.enter_if_idle():
            [(shape_hw, image)] = images
            self._finish(self._start(shape_hw, [image]))
        else:
            self._room.add(images)

    def _start_batches(self) -> None:
        while True:
            self._finisher.submit(self._finish, self._start(*self._room.take()))

    def _start(self, shape_hw: ShapeHw, images: list[WaitingImage]) -> _Launches:
        """One launch or, if that fails, a launch or an error for each image."""

        def start(group: list[WaitingImage]) -> RunningBatch:
            self._engine.use_on_this_thread()
            decoded = decoder.decode([image.file for image in group], [image.size_hw for image in group])
            return self._engine.launch(*decoded, shape_hw)

        decoder = self._decoders.get()
        try:
            return list(isolating(start, images))
        finally:
            self._decoders.put(decoder)

    def _finish(self, launches: _Launches) -> None:
        while launches:  # each gives its pixels back before the next batch asks for its own
            self._answer(*launches.pop())
        self._room.finish()


def _pixels_of(image: WaitingImage) -> int:
    return image.size_hw[0] * image.size_hw[1]
