"""The open streams of one engine: their decoders, their limit, and the answer to each request."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from dalidet.builds.card import shape_for
from dalidet.data.video.streams import MAX_REORDERED, Format, Order, Verb
from dalidet.errors import STREAM_LOST, STREAM_REFUSED
from dalidet.server.cuda import end_if_cuda_is_broken
from dalidet.server.engines.streams.batches import Batcher, Placing, Waiting, Working
from dalidet.server.engines.streams.canvas import Painter
from dalidet.server.engines.streams.cuvid import library
from dalidet.server.engines.streams.nvdec import Nvdec
from dalidet.server.engines.streams.software import SoftwareDecoder
from dalidet.server.link import HAS_ROW, Answers, EngineTask, NamedArrays, StreamOrder, joined

if TYPE_CHECKING:
    from dalidet.server.engines.compiled import CompiledEngine

Place = Callable[[list[tuple[int, int]]], tuple[NDArray[np.float32], NDArray[np.int32]]]  # as `Placer.place`

LIMIT_VARIABLE = "DALIDET_DECODERS"

_GPU_BYTES_PER_DECODER = 512 << 20  # so that they take about a quarter of the GPU when all are in use
_USUAL_PIXELS = 1920 * 1088  # a larger stream counts as several
_IDLE_S = 10.0
_GPU_THREADS = 6  # that decode at a time. More of them only wait for each other, and decode fewer pictures


class Decoder(Protocol):
    def decode(self, number: int, packet: bytes, *, is_needed: bool) -> dict[int, torch.Tensor]:
        """NV12 pictures by the numbers of their packets, each no later than it is due for display."""

    def rest(self) -> dict[int, torch.Tensor]:
        """Those that it still holds when the packets have ended."""

    def wait(self) -> None:
        """Until the pictures that it has given are complete, so that any CUDA stream may read them."""

    def close(self) -> None: ...


class _Stream:
    """Whoever works on it holds `turn`."""

    def __init__(self, stored: Format, first: int) -> None:
        self.turn, self.used_s = threading.Lock(), time.monotonic()
        self.weight = math.ceil(stored.height * stored.width / _USUAL_PIXELS)
        self.next_number = first
        self.decoder: Decoder | None = None
        self.placing: Placing | None = None
        self._pictures: dict[int, torch.Tensor] = {}  # that are not due yet

    def wanted_pictures(self, order: Order) -> list[torch.Tensor | None]:
        assert self.decoder
        wanted = []
        for number, (packet, shown, is_wanted) in enumerate(order.steps, order.first):
            if packet:
                self._pictures |= self.decoder.decode(number, packet, is_needed=is_wanted or shown != number)
            elif is_wanted and shown != number and shown not in self._pictures:
                self._pictures |= self.decoder.rest()
            picture = self._pictures.pop(shown, None)
            wanted += [picture] if is_wanted else []
            while len(self._pictures) > MAX_REORDERED:
                del self._pictures[min(self._pictures)]
        self.decoder.wait()
        self.next_number, self.used_s = order.first + len(order.steps), time.monotonic()
        return wanted


class Streams:
    def __init__(self, task: EngineTask, engine: "CompiledEngine", place: Place, working: Working) -> None:
        self._task, self._engine, self._place, self._working = task, engine, place, working
        self._device = torch.device("cpu" if task.device_id is None else f"cuda:{task.device_id}")
        self._limit = _limit_on(self._device)
        self._streams: dict[bytes, _Stream] = {}
        self._placings: weakref.WeakValueDictionary[Format, Placing] = weakref.WeakValueDictionary()
        self._counting, self._placing = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(self._limit + 1)  # so that no stream waits for another's decoder to open
        self._decoding = self._threads if task.device_id is None else ThreadPoolExecutor(_GPU_THREADS)
        self._batcher = Batcher(engine, working)
        threading.Thread(target=self._close_idle, daemon=True).start()

    def take(self, request: StreamOrder, send: Callable[[Answers], object]) -> None:
        """Returns at once. `HAS_ROW` in the answer says which of the wanted frames have a row in its other outputs."""
        goes_on = request.order.verb is Verb.GO_ON
        if goes_on and (stream := self._streams.get(request.stream)):
            stream.used_s = time.monotonic()  # it is not idle while it waits for a thread
        threads = self._decoding if goes_on else self._threads
        threads.submit(self._obey, request, _Reply(request.number, self._task.device_id, send))

    def _obey(self, request: StreamOrder, reply: "_Reply") -> None:
        _, name, order = request
        try:
            with self._working():
                if order.verb is Verb.ASK:
                    return reply.send({HAS_ROW: np.array([self._used() < self._limit])})
                stream = self._open(name, order) if order.verb is Verb.OPEN else self._resume(name, order)
                if order.verb is Verb.CLOSE:
                    self._close(name, stream)
                    return reply.expect([])
                pictures = self._decode(name, stream, order)
        except Exception as error:
            return reply.fail(error)
        reply.turn = stream.turn  # which bounds the pictures that one stream can have waiting
        reply.expect([picture is not None for picture in pictures])
        whole = [picture for picture in pictures if picture is not None]
        if whole and (placing := stream.placing):
            self._batcher.add([Waiting(one, placing, partial(reply.fill, row)) for row, one in enumerate(whole)])

    def _used(self) -> int:
        return sum(stream.weight for stream in list(self._streams.values()))

    def _open(self, name: bytes, order: Order) -> _Stream:
        stream = _Stream(order.format, order.first)
        with self._counting:
            if name in self._streams:
                raise RuntimeError(f"{STREAM_REFUSED}: its id is in use")
            if self._used() + stream.weight > self._limit:
                raise RuntimeError(f"{STREAM_LOST}, and none of its {self._limit} decoders is free")
            stream.turn.acquire()
            self._streams[name] = stream
        return stream

    def _resume(self, name: bytes, order: Order) -> _Stream:
        stream = self._streams.get(name)
        if not stream or not stream.turn.acquire(blocking=False):
            raise RuntimeError(STREAM_LOST)
        if order.verb is Verb.GO_ON and order.first != stream.next_number:
            self._close(name, stream)
            raise RuntimeError(STREAM_LOST)
        return stream

    def _decode(self, name: bytes, stream: _Stream, order: Order) -> list[torch.Tensor | None]:
        """Closes the stream if it fails."""
        try:
            if order.verb is Verb.OPEN:
                stream.placing, stream.decoder = self._placing_of(order.format), self._decoder_for(order.format)
            return stream.wanted_pictures(order)
        except Exception as error:
            self._close(name, stream)
            raise RuntimeError(f"{STREAM_REFUSED}: {error}") from None

    def _close(self, name: bytes, stream: _Stream) -> None:
        """Its turn is never given up, so nothing uses it again."""
        if stream.decoder:
            stream.decoder.close()
        del self._streams[name]

    def _close_idle(self) -> None:
        while True:
            time.sleep(_IDLE_S / 4)
            self._close_those_unused_since(time.monotonic() - _IDLE_S)

    def _close_those_unused_since(self, since_s: float) -> None:
        for name, stream in list(self._streams.items()):
            if stream.used_s < since_s and stream.turn.acquire(blocking=False):
                self._close(name, stream)

    def _decoder_for(self, stored: Format) -> Decoder:
        size_hw, device_id = (stored.height, stored.width), self._task.device_id
        return SoftwareDecoder(stored.codec, size_hw) if device_id is None else Nvdec(stored.codec, size_hw, device_id)

    def _placing_of(self, stored: Format) -> Placing:
        settings = self._task.preprocessing
        with self._placing:
            if not (placing := self._placings.get(stored)):
                [geometry], [(height, width)] = self._place([stored.upright_hw])
                shape_hw = shape_for(stored.upright_hw, self._engine.layout.shapes_hw, settings)
                if settings["centred"]:  # the shape is the middle of the canvas
                    geometry[4:] -= np.subtract(settings["canvas_hw"], shape_hw)[::-1] // 2
                offset_xy = round(float(geometry[4])), round(float(geometry[5]))
                painter = Painter(stored, (int(height), int(width)), offset_xy, settings, self._device)
                placing = self._placings[stored] = Placing(painter, geometry, shape_hw)
            return placing


class _Reply:
    """To one request, whose frames may run in different batches."""

    def __init__(self, number: int, device_id: int | None, send: Callable[[Answers], object]) -> None:
        self._number, self._device_id, self._send = number, device_id, send
        self.turn: threading.Lock | None = None  # of its stream, which is given up with the answer
        self._has_row: list[bool] = []
        self._rows: dict[int, Any] = {}
        self._lock = threading.Lock()

    def expect(self, has_row: list[bool]) -> None:
        self._has_row = has_row
        if not any(has_row):
            self.send({HAS_ROW: np.array(has_row, bool)})

    def fill(self, row: int, outcome: NamedArrays | Exception) -> None:
        with self._lock:
            self._rows[row] = outcome
            if len(self._rows) < sum(self._has_row):
                return
        rows = [self._rows[row] for row in sorted(self._rows)]
        if errors := [one for one in rows if isinstance(one, Exception)]:
            return self.fail(errors[0])
        self.send(joined(rows) | {HAS_ROW: np.array(self._has_row)})

    def send(self, outputs: NamedArrays, error: str | None = None) -> None:
        if self.turn:
            self.turn.release()
        self._send(Answers([self._number], outputs, error))

    def fail(self, error: Exception) -> None:
        if STREAM_LOST not in str(error):
            end_if_cuda_is_broken(self._device_id, error)
        self.send({}, str(error))


def _limit_on(device: torch.device) -> int:
    """How many streams of 1080p may be open."""
    if given := os.environ.get(LIMIT_VARIABLE):
        if not given.isdecimal():
            raise ValueError(f"{LIMIT_VARIABLE} is a number of decoders, from 0, not {given!r}")
        return int(given)
    if device.type == "cuda":
        with suppress(OSError):  # a container without the driver's video libraries
            library("nvcuvid")
            return int(torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_DECODER)
    return 0
