"""The process that holds one GPU's compiled engine and its DALI pipelines. It ends when its last worker has gone.

As two Triton steps, decoder and network would be two processes, which take the GPU in turns.
"""

import contextlib
import gc
import itertools
import json
import math
import os
import queue
import socket
import sys
import threading
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    gc.set_threshold(100_000)  # until it has loaded, which would lose a quarter of its time to collections

import numpy as np
import torch
from numpy.typing import NDArray

from dalidet.admit.pulse import Pulse
from dalidet.builds.card import shape_for
from dalidet.migrations.repository import CombinedDecoder, stored_decoder
from dalidet.programs.network import BatchLayout, ShapeHw
from dalidet.server.cuda import end_if_cuda_is_broken
from dalidet.server.engines.compiled import CompiledEngine, RunningBatch
from dalidet.server.engines.decoder import Decoder, Labeller
from dalidet.server.engines.video import VideoDetector
from dalidet.server.engines.waiting import WaitingRoom
from dalidet.server.isolation import isolating
from dalidet.server.link import AdmittedPiece, Answers, EngineTask, Link, NamedArrays, ProgressNote, Started

_DECODERS = 2  # on a GPU: one parses its files while the other's are decoded
_DEPTH = 4  # batches under way on a GPU
_MOST_VIDEOS = 8  # pieces at a time on a GPU, which has several video decoders
_GPU_BYTES_PER_VIDEO = 4 << 30  # so that the pieces take a small share of the GPU, even in 4K


class _WaitingImage(NamedTuple):
    file: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    size_hw: tuple[int, int]
    link: Link
    number: int


_Launches = list[tuple[list[_WaitingImage], RunningBatch | Exception]]


class Service:
    def __init__(self, task: EngineTask, decoder: type[Decoder]) -> None:
        self.task, self.decoder = task, decoder
        self._links: list[Link] = []
        self._loaded, self._error = threading.Event(), ""
        self._pulse: Pulse | None = None

    def run(self, listener: socket.socket) -> None:
        """The first worker to connect is the one that started this process, and hears of its progress."""
        self._welcome(listener.accept()[0])
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        try:
            self.load()
        except Exception as error:
            traceback.print_exc()
            self._error = f"{type(error).__name__}: {error}"
        self._loaded.set()
        threading.Event().wait()

    def load(self) -> None:
        task, on_gpu = self.task, self.task.device_id is not None
        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} cannot use this GPU; check its CUDA driver")
        device = torch.device(f"cuda:{task.device_id}" if on_gpu else "cpu")
        with ThreadPoolExecutor(1) as background:
            decoders = background.submit(lambda: [self._open_decoder() for _ in range(_DECODERS if on_gpu else 1)])
            shapes = tuple((height, width) for height, width in task.shapes_hw)
            layout, first = BatchLayout(task.max_batch_size, shapes), self._links[0]
            self._engine = CompiledEngine(
                Path(task.folder, "model.pt2"), layout, device, lambda text: first.send(ProgressNote(text))
            )
        self._engine.capture()  # only now, when DALI's first allocations cannot fall into a graph
        self._pulse = Pulse(f"the engine of {Path(task.folder).parent.name}", on_gpu=on_gpu)
        self._room: WaitingRoom[ShapeHw, _WaitingImage] = WaitingRoom(
            self._engine.batch_sizes, _DEPTH if on_gpu else 2, self._pulse, lambda image: math.prod(image.size_hw)
        )
        self._finisher = ThreadPoolExecutor(1)
        if Path(task.folder, "labels.dali").exists():
            self._labeller = Labeller(task)
        if Path(task.folder, "video.dali").exists():
            self._video = VideoDetector(task, self._engine, self._room.beside)
            memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
            self._video_threads = ThreadPoolExecutor(min(max(1, memory // _GPU_BYTES_PER_VIDEO), _MOST_VIDEOS))
        self._decoders: queue.LifoQueue[Decoder | CombinedDecoder] = queue.LifoQueue()
        for decoder in decoders.result():
            self._decoders.put(decoder)
            threading.Thread(target=self._start_batches, daemon=True).start()
        gc.collect()
        gc.set_threshold(700)  # Python's own
        gc.freeze()  # with PyTorch loaded, a full collection would stop every request for a fifth of a second

    def _open_decoder(self) -> Decoder | CombinedDecoder:
        task = self.task
        return stored_decoder(Path(task.folder), task.max_batch_size, task.threads, task.device_id) or self.decoder(
            task
        )

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(PermissionError):
                self._welcome(listener.accept()[0])

    def _welcome(self, connection: socket.socket) -> None:
        self._links.append(link := Link(connection))
        for job in (self._greet, self._listen):
            threading.Thread(target=job, args=[link], daemon=True).start()

    def _greet(self, link: Link) -> None:
        self._loaded.wait()
        _send(link, Started(self._error or None))

    def _listen(self, link: Link) -> None:
        for message, data in link:
            if isinstance(message, AdmittedPiece):
                self._video_threads.submit(self._answer_piece, link, message, data)
                continue
            numbers, lengths, sizes_hw = message
            files = [data[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]
            images = list(map(_WaitingImage, files[::2], files[1::2], sizes_hw, itertools.repeat(link), numbers))
            shapes = [
                shape_for(size_hw, self._engine.layout.shapes_hw, self.task.preprocessing) for size_hw in sizes_hw
            ]
            if len(images) == 1 and self._room.enter_if_idle():  # waking two threads would take as long as the network
                self._finish(self._start(shapes[0], images))
            else:
                self._room.add(zip(shapes, images, strict=True))
        self._links.remove(link)
        if not self._links:
            if self._pulse:
                self._pulse.close()
            os._exit(0)

    def _start_batches(self) -> None:
        while True:
            self._finisher.submit(self._finish, self._start(*self._room.take()))

    def _start(self, shape_hw: ShapeHw, images: list[_WaitingImage]) -> _Launches:
        """One launch or, if that fails, a launch or an error for each image."""

        def start(group: list[_WaitingImage]) -> RunningBatch:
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

    def _answer(self, images: list[_WaitingImage], launch: RunningBatch | Exception) -> None:
        """Decodes the labels while the GPU works, and sends each worker its own answers."""
        groups: dict[tuple[Link, bool], list[int]] = defaultdict(list)  # places, by worker and by having labels
        for place, image in enumerate(images):
            groups[image.link, len(image.labels) > 0].append(place)
        labelled = [place for place, image in enumerate(images) if len(image.labels)]
        try:
            if isinstance(launch, Exception):
                raise launch
            targets = self._targets_of([images[place] for place in labelled])
            outputs, error = launch.result(), None
        except Exception as cause:
            end_if_cuda_is_broken(self.task.device_id, cause)
            targets, outputs, error = {}, {}, str(cause)
        for (link, has_labels), places in groups.items():
            own = {name: rows[places] for name, rows in outputs.items()}
            if has_labels:
                own |= {name: rows[np.searchsorted(labelled, places)] for name, rows in targets.items()}
            _send(link, Answers([images[place].number for place in places], own, error))

    def _answer_piece(self, link: Link, piece: AdmittedPiece, file: NDArray[np.uint8]) -> None:
        try:
            answers = Answers([piece.number], self._video.detect(piece, file))
        except Exception as cause:
            end_if_cuda_is_broken(self.task.device_id, cause)
            answers = Answers([piece.number], {}, str(cause))
        _send(link, answers)

    def _targets_of(self, images: list[_WaitingImage]) -> NamedArrays:
        if not images:
            return {}
        return self._labeller.decode([image.labels for image in images], [image.size_hw for image in images])


def _send(link: Link, message: object) -> None:
    with contextlib.suppress(OSError):  # a worker that has gone needs no answer
        link.send(message)


def main(decoder: type[Decoder] = Decoder) -> None:
    """The arguments are a `EngineTask` as JSON and the descriptor of a listening socket."""
    Service(EngineTask(**json.loads(sys.argv[1])), decoder).run(socket.socket(fileno=int(sys.argv[2])))


if __name__ == "__main__":
    main()
