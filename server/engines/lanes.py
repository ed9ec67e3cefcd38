"""The way of an image through the compiled engine: it waits for a batch, is decoded, and is run.

On a GPU, the files that the CPU must decode get a lane of their own, so that baseline JPEGs share no batch with them.
"""

import itertools
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.builds.engines import PROGRESS_MARK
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
_OTHERS_FOR_A_LANE = 64  # files that are not baseline JPEGs, after which more are expected


class WaitingImage(NamedTuple):
    file: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    size_hw: tuple[int, int]
    link: Link
    number: int


Answer = Callable[[list[WaitingImage], RunningBatch | Exception], None]
_Launches = list[tuple[list[WaitingImage], RunningBatch | Exception]]


def lane_tasks(task: EngineTask) -> list[list[EngineTask]]:
    """What each decoder of each lane is opened with."""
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


class Lanes:
    """The second lane is opened only when such files keep coming, since a GPU has room for few decoders."""

    def __init__(self, first: Lane, open_second: Callable[[], Lane] | None) -> None:
        self._first = self._second = first
        self._may_widen = open_second is not None
        self._others, self._has_met_many = itertools.count(1), threading.Event()
        if open_second:
            threading.Thread(target=self._widen, args=[open_second], daemon=True).start()

    def add(self, images: list[tuple[ShapeHw, WaitingImage]], are_baseline: list[bool]) -> None:
        by_lane: dict[Lane, list[tuple[ShapeHw, WaitingImage]]] = defaultdict(list)
        for image, is_baseline in zip(images, are_baseline, strict=True):
            by_lane[self._first if is_baseline else self._second].append(image)
            if not is_baseline and next(self._others) == _OTHERS_FOR_A_LANE:
                self._has_met_many.set()
        for lane, own in by_lane.items():
            lane.add(own, may_block=len(images) == 1 and (are_baseline[0] or not self._may_widen))

    def _widen(self, open_second: Callable[[], Lane]) -> None:
        self._has_met_many.wait()
        try:
            self._second = open_second()
        except Exception as error:
            cause = f"more decoders could not be opened ({str(error)[:200]!r})"
            print(f"{PROGRESS_MARK}JPEGs go on sharing batches with slower files, since {cause}", file=sys.stderr)


def _pixels_of(image: WaitingImage) -> int:
    return image.size_hw[0] * image.size_hw[1]
