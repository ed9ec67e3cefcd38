"""The `dalidet_compiled` backend: admission and responses, around the compiled engine's own process.

Triton's Python backend costs a third of a millisecond for each request and each step. So a request has just this one
step, and several of these workers feed one engine.
"""

import hashlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dalidet.admit import Overload, Refusal, check_length
from dalidet.admit.formats.scan import HELPERS, checks_scans, compiled_check, safe_in_shares
from dalidet.admit.images import AdmittedImage, prepare_pillow, readmitted
from dalidet.admit.labels import encode_npy
from dalidet.admit.lane import SlowLane
from dalidet.admit.requests import check_build, take_inputs
from dalidet.admit.samples import image_under, labels_under, naming
from dalidet.admit.versions import check_dali
from dalidet.builds.bundles import files_in
from dalidet.builds.engines import PROGRESS_MARK
from dalidet.errors import NOT_FINITE, VIDEO_NOT_DECODED, ServerError
from dalidet.server.backends.batches import BatchedModel, response_of
from dalidet.server.backends.engine_client import EngineAnswer, EngineClient
from dalidet.server.backends.pieces import admit_piece
from dalidet.server.backends.streams import StreamDesk
from dalidet.server.link import EngineTask, NamedArrays, joined

_SENDERS = 2  # each response is a round trip to Triton's process
_ADMITTERS = 2  # for the files that Pillow must look at
_LINGER_S = 0.004
_PIECES = 8  # of video, that a worker holds


@dataclass(eq=False, slots=True)
class _OpenRequest:
    """It may hold several images, which may run in different batches."""

    sender: Any
    answers: list[Any]  # for each image, its outputs or an exception
    unanswered: int
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False, slots=True)
class _RequestImage:
    request: _OpenRequest
    row: int
    file: Any
    labels: bytes | None
    size_hw: tuple[int, int] = (0, 0)  # once it is admitted
    came_admitted: bool = False  # with its SIZE
    places: list[int] | None = None  # of the wanted frames, if the file is a piece of video


class TritonPythonModel(BatchedModel):
    command = ("python3", "-m", "dalidet.server.engines.service")  # the stub's own packages are that Python's

    def uses_torch(self) -> bool:
        return False

    def load(self) -> None:
        self._batch_size = self.config["max_batch_size"]
        self._rules = json.loads(self.parameter("rules", "{}"))
        self._rules["device"] = "cpu" if self.device_id is None else "gpu"
        if checks_scans(self._rules["device"]):
            compiled_check()  # now, and not during a request
        check_dali(self._rules["dali"])
        prepare_pillow()
        self._piece_admitter, self._pieces = ThreadPoolExecutor(1), threading.Semaphore(_PIECES)
        self._admitters, self._senders = ThreadPoolExecutor(_ADMITTERS), ThreadPoolExecutor(_SENDERS)
        self._checkers = ThreadPoolExecutor(HELPERS)
        self._lane = SlowLane(self._rules)
        self._unadmitted = threading.Semaphore(self._batch_size)
        threads, shapes = int(self.parameter("num_threads", "1")), json.loads(self.parameter("shapes_hw", "[]"))
        task = EngineTask(
            str(self.folder), self.device_id, self._batch_size, threads, shapes, self._rules["preprocessing"]
        )
        group = int(self.instance_name.rpartition("_")[2]) // int(self.parameter("workers_per_engine", "1"))
        self._files = [(one.name, one.stat().st_ctime_ns) for one in sorted(self.folder.iterdir()) if one.is_file()]
        self._engine: EngineClient[_RequestImage] = self._connect(task, group, self._on_answers)
        self._streams = StreamDesk(self, self._rules, task, self._connect)

    def execute(self, requests: list[Any]) -> None:
        """Returns when there is room for more, so that an overload waits in Triton's queue, which has a limit."""
        ready, count = [], 0
        for request, inputs in zip(requests, take_inputs(requests), strict=True):
            count += len(inputs["IMAGE_FILE"])
            if "STREAM" in inputs:
                self._streams.take(request, inputs)
                continue
            if "FRAMES" in inputs:
                self._take_piece(request, inputs)
                continue
            for image in self._images_of(request, inputs):
                try:
                    if self._admit_at_once(image):
                        ready.append(image)
                        continue
                except Refusal as error:
                    self._answer(image, error)
                    continue
                self._admit_later(image)
        self._submit(self._safe_ones(ready) if checks_scans(self._rules["device"]) else ready)
        if count < self._batch_size <= 2 * len(self._engine):
            time.sleep(_LINGER_S)  # the engine is busy, and a few large hand-overs cost less than many small ones
        self._engine.wait_for_fewer_than(2 * self._batch_size)

    def finalize(self) -> None:
        self._checkers.shutdown()
        self._admitters.shutdown()
        self._piece_admitter.shutdown()
        self._lane.close()
        self._streams.close()
        self._engine.close()
        self._senders.shutdown()
        super().finalize()

    def _connect(self, task: EngineTask, group: int, on_answers: Callable[..., object]) -> EngineClient[Any]:
        """The name is the same for the workers that share an engine, and another once the model's files change."""
        name = hashlib.sha256(repr((os.getppid(), group, task, self._files)).encode()).hexdigest()[:32]
        return EngineClient(name, self.command, task, self._tell, on_answers)

    def _tell(self, message: str) -> None:
        pb_utils.Logger.log_info(f"{PROGRESS_MARK}{self.config['name']}: {message}")

    def _images_of(self, triton_request: Any, inputs: dict[str, Any]) -> list[_RequestImage]:
        """There are none if the whole request is refused, which is done here."""
        sender, sizes_hw = triton_request.get_response_sender(), inputs.get("SIZE", ())
        try:
            parameters = {} if len(sizes_hw) else check_build(triton_request, self._rules)
            files, *labels = files_in([inputs[name] for name in ("IMAGE_FILE", "LABELS") if name in inputs], parameters)
        except (Refusal, Overload) as error:
            sender.send(self.failure(error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            return []
        request = _OpenRequest(sender, [None] * len(files), len(files))
        images = [
            _RequestImage(request, row, file.data, labels[0][row].tobytes() if labels else None)
            for row, file in enumerate(files)
        ]
        for image, (height, width) in zip(images, sizes_hw, strict=False):
            image.size_hw, image.came_admitted = (int(height), int(width)), True
        return images

    def _admit_at_once(self, image: _RequestImage) -> bool:
        if image.came_admitted:
            return True
        with naming("IMAGE"):
            check_length(image.file, self._rules["max_file_bytes"])
        plain = self._lane.quick_jpeg(image.file)
        image.file, image.size_hw = plain or (image.file, (0, 0))
        return plain is not None

    def _safe_ones(self, images: list[_RequestImage]) -> list[_RequestImage]:
        """Those that the GPU may decode. The others are admitted again, apart."""
        are_safe = safe_in_shares([image.file for image in images], self._checkers)
        for image, is_safe in zip(images, are_safe, strict=True):
            if not is_safe:
                self._admit_later(image)
        return list(itertools.compress(images, are_safe))

    def _admit_later(self, image: _RequestImage) -> None:
        self._unadmitted.acquire()
        self._admitters.submit(self._admit_or_defer, image)

    def _admit_or_defer(self, image: _RequestImage) -> None:
        try:
            image.file = bytes(image.file)
            if image.came_admitted:
                self._admit(image, lambda file: AdmittedImage(readmitted(file), image.size_hw))
            elif self._lane.takes(image.file):
                self._lane.submit(len(image.file), partial(self._admit, image, self._lane.admit))
            else:
                self._admit(image, partial(image_under, self._rules))
        except Exception as error:
            self._answer(image, error)
        finally:
            self._unadmitted.release()

    def _admit(self, image: _RequestImage, admit_image: Callable[[bytes], AdmittedImage]) -> None:
        try:
            with naming("IMAGE"):
                admitted = admit_image(image.file)
            image.file, image.size_hw = admitted.data, admitted.size_hw
        except Exception as error:
            self._answer(image, error)
        else:
            self._submit([image])
            self._engine.wait_for_fewer_than(3 * self._batch_size)

    def _submit(self, images: list[_RequestImage]) -> None:
        ready, files = [], []
        for image in images:
            try:
                files += [image.file, self._admitted_labels(image)]
                ready.append(image)
            except Refusal as refusal:
                self._answer(image, refusal)
            image.file = image.labels = None
        if ready:
            self._engine.submit(ready, files, [image.size_hw for image in ready])

    def _admitted_labels(self, image: _RequestImage) -> bytes:
        if image.labels is None:
            return b""
        with naming("LABELS"):
            return encode_npy(labels_under(self._rules, image.labels, image.size_hw))

    def _take_piece(self, request: Any, inputs: dict[str, Any]) -> None:
        whole = _OpenRequest(request.get_response_sender(), [None], 1)
        video = _RequestImage(whole, 0, inputs["IMAGE_FILE"][0].data, None, places=inputs["FRAMES"][0].tolist())
        try:
            check_build(request, self._rules)
            if len(inputs["FRAMES"]) > 1:
                raise Refusal("a request holds one video")
            if not self._pieces.acquire(blocking=False):
                raise Overload("Exceeds maximum queue size for video; send it again later")
        except (Refusal, Overload) as error:
            self._answer(video, error)
        else:
            self._piece_admitter.submit(self._admit_piece, video)

    def _admit_piece(self, video: _RequestImage) -> None:
        try:
            with naming("VIDEO"):
                piece, file = admit_piece(bytes(video.file), video.places or [], self._rules, self._rules["device"])
        except Exception as error:
            self._on_answers([video], error)
        else:
            video.file = None
            self._engine.submit_piece(video, piece, file)

    def _answer_of_piece(self, outcome: EngineAnswer) -> EngineAnswer:
        self._pieces.release()
        if isinstance(outcome, Exception):
            return Refusal(f"VIDEO: {outcome}") if VIDEO_NOT_DECODED in str(outcome) else outcome
        if _rows_not_finite(outcome):
            return ServerError(NOT_FINITE)
        return {f"FRAME_{name}": rows[None] for name, rows in outcome.items()}

    def _on_answers(self, images: list[_RequestImage], outcome: EngineAnswer) -> None:
        answers: list[tuple[_RequestImage, EngineAnswer]]
        if isinstance(outcome, Exception) or any(image.places is not None for image in images):
            answers = [(one, outcome if one.places is None else self._answer_of_piece(outcome)) for one in images]
        else:
            answers = [
                (image, {name: rows[row : row + 1] for name, rows in outcome.items()})
                for row, image in enumerate(images)
            ]
            for row in _rows_not_finite(outcome):
                answers[row] = images[row], ServerError(NOT_FINITE)
        if len(answers) == 1 and not len(self._engine):  # waking a sender would only delay it
            self._answer_all(answers)
        else:
            for first in range(min(_SENDERS, len(answers))):
                self._senders.submit(self._answer_all, answers[first::_SENDERS])

    def _answer_all(self, answers: list[tuple[_RequestImage, EngineAnswer]]) -> None:
        for image, answer in answers:
            self._answer(image, answer)

    def _answer(self, image: _RequestImage, answer: EngineAnswer) -> None:
        """Responds once every image of the request has its answer."""
        request = image.request
        with request.lock:
            request.answers[image.row] = answer
            request.unanswered -= 1
            if request.unanswered:
                return
        errors = [one for one in request.answers if isinstance(one, Exception)]
        response = self.failure(errors[0]) if errors else response_of(joined(request.answers))
        request.sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _rows_not_finite(outputs: NamedArrays) -> set[int]:
    finite = [np.isfinite(rows) for rows in outputs.values() if rows.dtype.kind == "f"]
    return {row for marks in finite if not marks.all() for row in np.nonzero(~marks)[0]}
