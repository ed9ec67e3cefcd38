"""The client for single images."""

import io
import os
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dalidet.admit.samples import stack_files
from dalidet.builds.card import Card
from dalidet.client.cameras.alone import OneCamera
from dalidet.client.cameras.results import FailedFrame, Position, track_id_by_clock
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling
from dalidet.client.frames import ArrayOrImage, as_file
from dalidet.client.rpc.connection import DEFAULT_URL, Access, Connection, Inputs
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S, Dispatcher, Outcome, Pace, default_concurrency
from dalidet.client.tiles import Tiler
from dalidet.client.tracking.tracker import Tracker
from dalidet.data.addresses import is_address, shown
from dalidet.data.documents import PAGES_IN_FLIGHT, Document, Page, check_dpi, open_document
from dalidet.data.documents.single import only_picture, several_in
from dalidet.data.remote.cameras import is_endless
from dalidet.data.shards.sample import Sample
from dalidet.data.video import Frame, frames, is_live
from dalidet.detections import NO_TRACK, Arrays, Detections, Evaluation
from dalidet.errors import DalidetError, InputError
from dalidet.interfaces import Resource
from dalidet.thresholds import ByClass, Thresholds, thresholds_for

File = bytes | str | Path
DetectionsOrError = Detections | DalidetError
_Numbered = tuple[int, Inputs | InputError]

NO_SAMPLE_ENSEMBLE = "the server has no sample ensemble; build it from a recipe with a [sample] table"
_USE_PAGES = "detect_pages answers for each page of a document, and dalidet predict for each page or frame"
_FRAMES_AT_ONCE = 16


class Detector(Resource):
    """A served detector. Methods take a file's bytes or its path, and may be called from several threads.

    An image may also be a Pillow image, or a `uint8` RGB array of shape (height, width, 3).

    A refused file raises `InputError`, and a server that does not answer `ServerError`. Each try has the deadline
    `timeout_s`; a server that is restarting or overloaded is given as long again.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        name: str = "",
        timeout_s: float = DEFAULT_TIMEOUT_S,
        access: Access | None = None,
    ) -> None:
        self._connection = Connection(url, name, access)
        try:
            self.card = self._connection.card()
            concurrency = default_concurrency(self.card, self._connection.gpu_count(self.card))
            self._pace = Pace(concurrency, timeout_s, patience_s=timeout_s)
            self._address = Address([url], name, access, timeout_s)
        except DalidetError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each class id, in the version of the model that answered last."""
        return dict(self.card.class_names)

    @property
    def thresholds(self) -> Thresholds:
        """For `Detections.above`: those stored with the version that answered last, or else 0.5 for every class."""
        return thresholds_for(self.card)

    def detect(self, image: File | ArrayOrImage, *, tile: bool = False) -> Detections:
        """Every detection, best first; `Detections.above` applies a threshold.

        With `tile`, a large picture is also sent as tiles at the model's own scale, which finds small objects.
        A PDF, and a file of several pages or frames, raises `InputError`; see `detect_pages`.
        """
        return self._detections(self._send("detect", self._picture(image), tile=tile))

    def detect_many(self, images: Iterable[File | ArrayOrImage], *, tile: bool = False) -> Iterator[DetectionsOrError]:
        """Sends images concurrently and yields in their order. An image that fails yields its error."""
        check_several(images)
        work = ((index, self._picture(image)) for index, image in enumerate(images))
        early: dict[int, DetectionsOrError] = {}
        due = 0
        for outcome in self._outcomes("detect", work, tile):
            early[outcome.tag] = outcome.error or self._detections(outcome.outputs)
            while due in early:
                yield early.pop(due)
                due += 1

    def detect_pages(
        self, document: File, *, dpi: int | None = None, tile: bool = False
    ) -> Iterator[tuple[Page, Detections]]:
        """Yields each page of a PDF or TIFF in order, with the detections in its pixels. `dpi` applies to a PDF.

        Raises `InputError` for a protected or damaged file, and the error of a page that fails when that page is due.
        """
        with opened_document(document, self.card, dpi) as opened:
            for number, answer in enumerate(page_answers(self, opened, tile=tile), 1):
                if isinstance(answer, DalidetError):
                    raise type(answer)(f"page {number}: {answer}")
                yield answer

    def detect_video(
        self,
        source: str | Path,
        *,
        track: bool = False,
        min_score: float | str | Path | ByClass | Thresholds | None = None,
        every: int = 1,
        tile: bool = False,
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Yields each frame of a video file in order, or the newest of a live address, with its detections.

        Those are all that reach `min_score`, if it is given. With `track` they are the boxes that have a track: it
        starts at `min_score` or the model's thresholds, and weaker boxes continue it.
        Raises the error of a frame when that frame is due, and `InputError` after the good frames of a damaged file.
        """
        least = None if min_score is None else Thresholds.of(min_score, self.class_names)
        if is_live(source := os.fspath(source)) or (source.startswith(("http://", "https://")) and is_endless(source)):
            yield from self._live_frames(source, least, Handling(every, tile, track, wants_pictures=True))
            return
        trackers: dict[int, Tracker] = defaultdict(lambda: Tracker(thresholds=least or self.thresholds))  # by stream
        with closing(_frames_in_groups(source, every)) as groups:
            for group in groups:
                for frame, found in zip(group, self.detect_many([one.rgb for one in group], tile=tile), strict=True):
                    if isinstance(found, DalidetError):
                        raise type(found)(f"frame {frame.number}: {found}")
                    if track:
                        found = trackers[frame.stream].update(found, frame.time_s)
                        yield frame, found[found.track_ids != NO_TRACK]
                    else:
                        yield frame, found.above(least) if least else found

    def evaluate(self, image: File | ArrayOrImage, labels: File) -> Evaluation:
        """The detections, and the `.npy` labels as the server decoded them, in the same frame."""
        inputs = self._read(IMAGE=image, LABELS=labels)
        if not isinstance(inputs, InputError) and (what := several_in(inputs["IMAGE"])):
            raise InputError(f"IMAGE: the file is {what}, and the labels are of one picture; pass that picture")
        outputs = self._send("evaluate", inputs)
        return Evaluation.from_outputs(outputs, self.card.class_names)

    def preprocess(self, image: File | ArrayOrImage, labels: File) -> Arrays:
        """The outputs of the `preprocess` ensemble by name, without the batch axis."""
        return self._send("preprocess", self._read(IMAGE=image, LABELS=labels))

    def sample(self, members: Mapping[str, File], *, seed: int = 0) -> Arrays:
        """The outputs of the `sample` ensemble for a sample's members, named as in a shard: `RGB.webp`, `label.npy`."""
        files = self._read(**members)
        if isinstance(files, InputError):
            raise files
        sample = Sample("", files, lambda name, _: files[name])
        return self._send("sample", sample_inputs(sample, self.card, seed))

    def _live_frames(
        self, url: str, least: Thresholds | None, handling: Handling
    ) -> Iterator[tuple[Frame, Detections]]:
        camera, first = Camera.at(url, least, self.card), Position(next_track_id=track_id_by_clock())
        with OneCamera(camera, self._address, handling, first) as results:
            for frame, _, _ in results:
                if isinstance(frame, FailedFrame):
                    raise InputError(f"frame {frame.number}: {frame.error}")
                assert frame and frame.rgb is not None
                self.card, found = frame.card, frame.found
                if handling.tracks:
                    found = found[found.track_ids != NO_TRACK]
                elif least:
                    found = found.above(frame.thresholds)
                yield Frame(frame.number, frame.time_s, frame.rgb), found

    def _detections(self, outputs: Arrays) -> Detections:
        return Detections.from_outputs(outputs, self.card.class_names)

    def _send(self, role: str, inputs: Inputs | InputError, *, tile: bool = False) -> Arrays:
        [outcome] = self._outcomes(role, [(0, inputs)], tile)
        if outcome.error:
            raise outcome.error
        return outcome.outputs

    def _outcomes(
        self, role: str, work: Iterable[_Numbered], tile: bool, cancel: threading.Event | None = None
    ) -> Iterator[Outcome[int]]:
        """In order of completion. The card follows the version that answers."""
        follow = partial(setattr, self, "card")
        dispatcher = Dispatcher([self._connection], self.card, role, self._pace, follow=follow, cancel=cancel)
        for outcome in (Tiler(dispatcher, self.card) if tile else dispatcher).run(work):
            if outcome.model_version and outcome.model_version != str(self.card.model_version):
                self.card = self._connection.card()
            yield outcome

    def _picture(self, image: File | ArrayOrImage) -> dict[str, bytes] | InputError:
        """A request to `detect`, whose one answer must be for all of the file."""
        inputs = self._read(IMAGE=image)
        if isinstance(inputs, InputError):
            return inputs
        try:
            return {"IMAGE": only_picture(inputs["IMAGE"], self.card.limits, _USE_PAGES)}
        except InputError as error:
            return InputError(f"IMAGE: {error}")

    def _read(self, /, **files: File | ArrayOrImage) -> dict[str, bytes] | InputError:
        try:
            return {name: _bytes_of(name, file, self.card.limits.max_file_bytes) for name, file in files.items()}
        except InputError as error:
            return error
        except OSError as error:
            return InputError(f"cannot read {error.filename}: {error.strerror}")


def page_answers(
    detector: Detector, document: Document, *, tile: bool
) -> Iterator[tuple[Page, Detections] | DalidetError]:
    """For each page in order, holding a few at a time. A page that fails yields its error."""

    def read(number: int) -> Page | InputError:
        try:
            return document.page(number)
        except InputError as error:
            return error

    for first in range(1, len(document) + 1, PAGES_IN_FLIGHT):
        pages = [read(number) for number in range(first, len(document) + 1)[:PAGES_IN_FLIGHT]]
        answers = detector.detect_many([page.file for page in pages if isinstance(page, Page)], tile=tile)
        while pages:
            if isinstance(page := pages.pop(0), InputError):
                yield page
            else:
                yield (page, answer) if isinstance(answer := next(answers), Detections) else answer


@contextmanager
def opened_document(document: File, card: Card, dpi: int | None = None) -> Iterator[Document]:
    """As `open_document`, from a file's bytes or its path."""
    check_dpi(dpi)
    if not isinstance(document, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"a document is a file's bytes or its path, not {type(document).__name__}")
    try:
        file = Path(document).open("rb") if isinstance(document, str | os.PathLike) else io.BytesIO(document)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    with file, open_document(file, card, dpi) as opened:
        yield opened


def sample_inputs(sample: Sample, card: Card, seed: int, member: str | None = None) -> dict[str, Any]:
    """A request to the `sample` ensemble."""
    if card.sample is None:
        raise InputError(NO_SAMPLE_ENSEMBLE)
    inputs = sample.files(card.limits.max_file_bytes, card.sample, member)
    if card.sample.clip:
        inputs["FRAMES"] = stack_files(inputs["FRAMES"])
    if not -(2**63) <= seed < 2**63:
        raise InputError(f"a seed is a signed 64-bit integer, not {seed}")
    return inputs | ({"SEED": np.array([seed], np.int64)} if card.sample.augment else {})


def _frames_in_groups(source: str, every: int) -> Generator[list[Frame], None, None]:
    group: list[Frame] = []
    try:
        for frame in frames(source, every):
            group.append(frame)
            if len(group) == _FRAMES_AT_ONCE:
                yield group
                group = []
    except InputError:
        yield group
        raise
    yield group


def _bytes_of(name: str, file: File | ArrayOrImage, limit: int) -> bytes:
    if isinstance(file, str | os.PathLike):
        if is_address(address := os.fspath(file)):
            raise InputError(f"{shown(address)} is an address, and a file is expected; predict reads addresses")
        _check_length(name, Path(file).stat().st_size, limit)
        return Path(file).read_bytes()
    if isinstance(file, bytes | bytearray | memoryview):
        data = bytes(file)
    elif name == "IMAGE":
        data = as_file(file, max_bytes=limit)
    else:
        raise InputError(f"{name}: expected a file's bytes or its path, not {type(file).__name__}")
    _check_length(name, len(data), limit)
    return data


def _check_length(name: str, length: int, limit: int) -> None:
    if length > limit:
        raise InputError(f"{name}: the file has {length:,} bytes and the limit (max_file_bytes) is {limit:,}")


def check_several(images: object) -> None:
    """The rows of one array would otherwise pass for gray pictures."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and images.ndim < 4
    ):
        raise InputError(f"detect_many takes several images, not one {type(images).__name__}; pass a list of them")
