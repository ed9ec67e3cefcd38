"""A piece of video through DALI and the compiled engine, a few frames at a time."""

import bisect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline

from dalidet.builds.card import shape_for
from dalidet.builds.dali_pipeline import open_pipeline
from dalidet.errors import VIDEO_NOT_DECODED
from dalidet.server.engines.compiled import CompiledEngine, RunningBatch
from dalidet.server.engines.decoder import Placer
from dalidet.server.engines.openings import check_opening
from dalidet.server.link import AdmittedPiece, EngineTask, NamedArrays, joined


class VideoDetector:
    """For several threads. Each step of its work lies within `working`."""

    def __init__(
        self, task: EngineTask, engine: CompiledEngine, working: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._serialized = Path(task.folder, "video.dali").read_bytes()
        self._device_id, self._engine, self._working = task.device_id, engine, working
        self._preprocessing = task.preprocessing
        self._placer, self._turn = Placer(task), threading.Lock()

    def detect(self, piece: AdmittedPiece, file: NDArray[np.uint8]) -> NamedArrays:
        """The detector's outputs, with a row for each wanted frame."""
        with self._turn:
            geometry, resized_hw = self._placer.place([piece.size_hw])
        shape_hw = shape_for(piece.size_hw, self._engine.layout.shapes_hw, self._preprocessing)
        most = self._engine.batch_sizes[shape_hw][-1]
        self._engine.use_on_this_thread()
        results: list[NamedArrays] = []
        launches: list[RunningBatch] = []
        sequences = wanted_pixels(self._serialized, self._device_id, piece, file, resized_hw)
        while True:
            with self._working():
                pixels = next(sequences, None)
                results += [launch.result() for launch in launches]  # which ran meanwhile
                if pixels is None:
                    return joined(results)
                batches = pixels.split(most) if len(pixels) else ()  # type: ignore[no-untyped-call]
                launches = [self._engine.launch(one, geometry.repeat(len(one), 0), shape_hw) for one in batches]


def wanted_pixels(
    serialized: bytes,
    device_id: int | None,
    piece: AdmittedPiece,
    file: NDArray[np.uint8],
    resized_hw: NDArray[np.int32],
) -> Iterator[torch.Tensor]:
    """NHWC, for each sequence that DALI decodes. A pipeline keeps its place in a file, so each piece has its own."""
    inputs = {"UPRIGHT_SIZE": np.array([piece.size_hw], np.float32), "SIZE": resized_hw}
    inputs |= {"WARP": piece.warp[None], "COLOURS": piece.colours[None]}
    first = 0
    try:
        if device_id is not None and piece.codec == "hevc":
            check_opening(file.tobytes(), device_id)
        pipeline = open_pipeline(serialized, batch_size=1, threads=1, device_id=device_id)
        pipeline.feed_input("VIDEO", [file])
        while first < piece.length:
            pixels, brightest = pipeline.run(**inputs)
            frames = torch.from_dlpack(pixels.as_tensor())[0]
            end = first + len(frames)
            # DALI pads with zeros where the decoder has dropped a picture, and the others then have wrong places.
            if end >= piece.length and not np.asarray(brightest.as_cpu()[0])[piece.length - 1 - first]:
                raise RuntimeError("the decoder gave too few pictures")
            own = piece.places[bisect.bisect_left(piece.places, first) : bisect.bisect_left(piece.places, end)]
            step = own[1] - own[0] if len(own) > 1 else 1
            if own and own == list(range(own[0], own[-1] + 1, step)):
                yield frames[own[0] - first : own[-1] - first + 1 : step]
            else:
                yield from [frames[place - first][None] for place in own] or [frames[:0]]
            first = end
        # Where NVDEC gives no picture at all, DALI returns whatever its buffers held, and never comes to an end.
        if device_id is not None and _has_more(pipeline, inputs):
            raise RuntimeError("the decoder gave no pictures, or too many")
    except RuntimeError as error:
        raise RuntimeError(f"{VIDEO_NOT_DECODED}: {_cause_of(error)}") from None


def _has_more(pipeline: Pipeline, inputs: dict[str, NDArray[Any]]) -> bool:
    try:
        pipeline.run(**inputs)
    except RuntimeError:
        return False
    return True


def _cause_of(error: RuntimeError) -> str:
    lines = str(error).partition("Stacktrace")[0].partition("C++ context")[0].strip().splitlines()
    return next((line for line in reversed(lines) if line.strip() and "no longer valid" not in line), "")[-300:]
