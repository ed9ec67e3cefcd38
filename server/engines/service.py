"""The process that holds one GPU's compiled engine and its DALI pipelines. It ends when its last worker has gone.

As two Triton steps, decoder and network would be two processes, which take the GPU in turns.
"""

import contextlib
import gc
import itertools
import json
import os
import socket
import sys
import threading
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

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
from dalidet.server.engines.decoder import Decoder, Labeller, Placer
from dalidet.server.engines.lanes import Lane, WaitingImage, lane_tasks
from dalidet.server.engines.streams.pool import Streams
from dalidet.server.engines.video import VideoDetector
from dalidet.server.engines.waiting import Activity
from dalidet.server.link import (
    AdmittedPiece,
    Answers,
    EngineTask,
    Images,
    Link,
    NamedArrays,
    ProgressNote,
    Started,
    StreamOrder,
)

_MOST_VIDEOS = 8  # pieces at a time on a GPU, which has several video decoders
_GPU_BYTES_PER_VIDEO = 4 << 30  # so that the pieces take a small share of the GPU, even in 4K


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
            decoders = background.submit(lambda: [list(map(self._open_decoder, lane)) for lane in lane_tasks(task)])
            shapes = tuple((height, width) for height, width in task.shapes_hw)
            layout, first = BatchLayout(task.max_batch_size, shapes), self._links[0]
            self._engine = CompiledEngine(
                Path(task.folder, "model.pt2"), layout, device, lambda text: first.send(ProgressNote(text))
            )
        self._engine.capture()  # only now, when DALI's first allocations cannot fall into a graph
        self._pulse = Pulse(f"the engine of {Path(task.folder).parent.name}", on_gpu=on_gpu)
        self._activity = Activity(self._pulse)
        if Path(task.folder, "labels.dali").exists():
            self._labeller = Labeller(task)
        if Path(task.folder, "video.dali").exists():
            self._video = VideoDetector(task, self._engine, self._activity.during)
            self._streams = Streams(task, self._engine, Placer(task).place, self._activity.during)
            memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
            self._video_threads = ThreadPoolExecutor(min(max(1, memory // _GPU_BYTES_PER_VIDEO), _MOST_VIDEOS))
        self._lanes = [Lane(self._engine, own, self._activity, self._answer) for own in decoders.result()]
        gc.collect()
        gc.set_threshold(700)  # Python's own
        gc.freeze()  # with PyTorch loaded, a full collection would stop every request for a fifth of a second

    def _open_decoder(self, task: EngineTask) -> Decoder | CombinedDecoder:
        stored = stored_decoder(Path(task.folder), task.max_batch_size, task.threads, task.device_id)
        return stored or self.decoder(task)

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
            if isinstance(message, StreamOrder):
                self._streams.take(message, partial(_send, link))
            elif isinstance(message, AdmittedPiece):
                self._video_threads.submit(self._answer_piece, link, message, data)
            else:
                self._take_images(link, message, data)
        self._links.remove(link)
        if not self._links:
            if self._pulse:
                self._pulse.close()
            os._exit(0)

    def _take_images(self, link: Link, message: Images, data: NDArray[np.uint8]) -> None:
        files = [data[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(message.lengths)])]
        images = map(WaitingImage, files[::2], files[1::2], message.sizes_hw, itertools.repeat(link), message.numbers)
        by_lane: dict[Lane, list[tuple[ShapeHw, WaitingImage]]] = defaultdict(list)
        for image, is_baseline in zip(images, message.are_baseline, strict=True):
            shape_hw = shape_for(image.size_hw, self._engine.layout.shapes_hw, self.task.preprocessing)
            by_lane[self._lanes[0 if is_baseline else -1]].append((shape_hw, image))
        for lane, own in by_lane.items():
            lane.add(own, may_block=len(message.numbers) == 1 and lane is self._lanes[0])

    def _answer(self, images: list[WaitingImage], launch: RunningBatch | Exception) -> None:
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

    def _targets_of(self, images: list[WaitingImage]) -> NamedArrays:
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
