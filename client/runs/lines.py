"""The plan of a prediction: from an item to a request, and from its outcome to a line of the results."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from dalidet.admit import Refusal
from dalidet.client.rpc.dispatcher import Dispatcher, Outcome, Pace
from dalidet.client.runs.catalogue import Entry, Kind
from dalidet.client.runs.items import WHOLE_FILE, Item, items_of
from dalidet.client.runs.parts import Part
from dalidet.client.runs.pieces import PieceSender
from dalidet.client.runs.send import BasePlan, Sender
from dalidet.data.video import Frame, frames
from dalidet.data.video_pieces import Piece, pieces
from dalidet.detections import Detections
from dalidet.errors import InputError, ServerError
from dalidet.picture_size import upright_size
from dalidet.thresholds import Thresholds

Turn = tuple[int, Item]  # with its place in the order of the results

_DOWNLOADS = 16  # at a time, in each process


@dataclass(frozen=True)
class Request:
    """An item, read and ready to send unless it has a `problem`."""

    turn: int
    item: Item
    files: dict[str, bytes] = field(default_factory=dict)
    size_hw: tuple[int, int] = (0, 0)  # upright
    problem: InputError | None = None
    counts: bool = True


class Line(NamedTuple):
    """One of `predictions.jsonl` or, if it has `failed`, of `failures.jsonl`."""

    turn: int
    file: str
    stamp: str
    position: int
    failed: bool
    text: bytes
    size_hw: tuple[int, int]
    drawing: tuple[str, bytes] | None = None  # a stem and a JPEG


@dataclass(frozen=True)
class PredictionPlan(BasePlan[Request, Line]):
    ensemble: str = "detect"
    thresholds: Thresholds = field(default_factory=Thresholds)
    every: int = 1
    part: Part = field(default_factory=Part)
    draw: Callable[[bytes, Detections], bytes] | None = None  # makes a JPEG of a still
    server_codecs: tuple[str, ...] = ()  # the videos that the servers decode

    def has_share_in(self, entry: Entry) -> bool:
        """Where there are fewer files than parts, a shard is shared among them; a video never is."""
        return entry.index in self.part.shards() and (entry.kind == Kind.SHARD or self.part.holds((entry.index, 0)))

    def items(self, entries: Iterable[Entry], *, portable: bool = False) -> Iterator[Turn]:
        """Those of this part that are not written yet."""
        return enumerate(
            item
            for entry in filter(self.has_share_in, entries)
            for item in items_of(entry, every=self.every, portable=portable, video=self._video)
            if item.position not in entry.done and self._is_own(entry, item)
        )

    def read(self, tickets: Iterable[Turn]) -> Iterator[Request]:
        """Remote files are fetched side by side."""
        downloads: deque[Future[Request]] = deque()
        threads = ThreadPoolExecutor(_DOWNLOADS)
        try:
            for turn, item in tickets:
                if item.is_remote:
                    downloads.append(threads.submit(self._request, turn, item))
                while downloads and (len(downloads) >= _DOWNLOADS or not item.is_remote):
                    yield downloads.popleft().result()
                if not item.is_remote:
                    yield self._request(turn, item)
            yield from (download.result() for download in downloads)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def record(self, outcome: Outcome[Request]) -> Line:
        request, item = outcome.tag, outcome.tag.item
        if outcome.error:
            return _line(request, {"error": str(outcome.error).removeprefix("IMAGE: ")})
        if outcome.model_version != str(self.card.model_version):  # whose classes may be others
            raise ServerError(
                f"the model changed from version {self.card.model_version} to {outcome.model_version} during the run"
            )
        found, (height, width) = (
            Detections.from_outputs(outcome.outputs, self.card.class_names).above(self.thresholds),
            request.size_hw,
        )
        drawing = None
        if self.draw and item.frame is None:
            try:
                drawing = item.stem, self.draw(request.files["IMAGE"], found)
            except (Refusal, OSError, ValueError) as error:
                return _line(request, {"error": f"cannot draw it: {error}"})
        fields = {"width": width, "height": height, "detections": found.to_dicts()}
        return _line(request, fields, drawing)

    def sender(self, dispatcher_of: Callable[[str, Pace], Dispatcher]) -> Sender[Request]:
        if not self.server_codecs:
            return super().sender(dispatcher_of)
        return PieceSender(dispatcher_of, self.card, self.pace, lambda request: request.item.part)

    def _video(self, location: str, every: int, start: int) -> Iterable[Frame | Piece]:
        if not self.server_codecs:
            return frames(location, every, start)
        return pieces(location, self.server_codecs, self.card.limits.max_file_bytes, every, start)

    def _is_own(self, entry: Entry, item: Item) -> bool:
        position = item.position if entry.kind == Kind.SHARD and item.position != WHOLE_FILE else 0
        return self.part.holds((entry.index, position))

    def _request(self, turn: int, item: Item) -> Request:
        if item.part:
            return Request(turn, item, size_hw=item.part[0].size_hw)
        try:
            data = item.read(self.card.limits.max_file_bytes)
            size_hw = upright_size(data)  # which the server does not tell
        except (InputError, Refusal) as error:
            return Request(turn, item, problem=InputError(str(error)))
        return Request(turn, item, {"IMAGE": data}, size_hw)


def _line(request: Request, fields: dict[str, object], drawing: tuple[str, bytes] | None = None) -> Line:
    item = request.item
    time_s = None if item.time_s is None else round(item.time_s, 6)
    text = json.dumps({"source": item.source, "frame": item.frame, "time_s": time_s} | fields).encode() + b"\n"
    return Line(request.turn, item.file, item.stamp, item.position, "error" in fields, text, request.size_hw, drawing)
