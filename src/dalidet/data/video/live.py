"""The newest frames of a camera or a network stream."""

import functools
import http.client
import itertools
import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from dalidet.data.addresses import STREAM_SCHEMES, has_host, shown
from dalidet.data.remote import cameras
from dalidet.data.video.demuxing import CONTAINERS, packets_of
from dalidet.data.video.frame import Converter, Frame, PixelAspect, check_every, require_av
from dalidet.errors import InputError
from dalidet.interfaces import Resource
from dalidet.machine import core_count

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

log = logging.getLogger(__name__)

_OPEN_TIMEOUT_S, _SILENCE_S = 15.0, 10.0
_RECONNECT_DELAYS_S = (0.25, 0.5, 1, 2, 4)  # the last is repeated
_CLOSE_WAIT_S = 1
_MAX_DRIFT_S = 5
_JPEG_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe")
_MAX_THREADS = 4  # each after the first delays the frames by one


def is_live(name: str) -> bool:
    """By its name alone, which does not tell a web camera from a file."""
    return name.lower().startswith(STREAM_SCHEMES) or _is_camera(name)


class _Decoded(NamedTuple):
    number: int
    time_s: float
    picture: "VideoFrame"
    pixel_aspect: Fraction
    converter: Converter


class LiveFrames(Resource):
    """Yields the newest frame whose number is a multiple of `every`, until `close`, which any thread may call.

    Numbers count every frame received and times count from the first; both go on rising across a reconnection.
    A source that gives no frame at the first attempt raises `InputError`. After that it is tried without end.
    """

    def __init__(self, location: str, every: int = 1) -> None:
        self.name = shown(location)
        check_every(every)
        require_av(self.name)
        self.dropped = 0  # frames that were due, and that a newer one replaced before they were taken
        self.reconnections = 0
        self._location, self._every = location, every
        self._received = 0
        self._clock = _Clock()
        self._newest: _Decoded | None = None
        self._failure: Exception | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._reader = threading.Thread(target=self._read, name="dalidet-live", daemon=True)

    def __iter__(self) -> Iterator[Frame]:
        if self._reader.ident is None:
            self._reader.start()
        while newest := self._take():
            yield Frame(newest.number, newest.time_s, newest.converter.rgb(newest.picture, newest.pixel_aspect))
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._stop()
        if self._reader.is_alive():
            self._reader.join(_CLOSE_WAIT_S)  # on a silent source it ends by itself, at its timeout

    def _stop(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()

    def _take(self) -> _Decoded | None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._closed.is_set())
            newest, self._newest = self._newest, None
            return None if self._closed.is_set() else newest

    def _read(self) -> None:
        try:
            self._stay_connected()
        except Exception as error:
            self._failure = error
        self._stop()

    def _stay_connected(self) -> None:
        attempts = 0
        while True:
            before = self._received
            cause = self._receive()
            if self._closed.is_set():
                return
            if not self._received:
                raise InputError(f"cannot read {self.name}: {cause}")
            if self._received > before:
                log.warning("lost %s (%s); reconnecting", self.name, cause)
                attempts = 0
            if self._closed.wait(_RECONNECT_DELAYS_S[min(attempts, len(_RECONNECT_DELAYS_S) - 1)]):
                return
            attempts += 1

    def _receive(self) -> str:
        """Reads one connection to its end, and returns why it ended. PyAV's own message would hold the password."""
        import av

        if not has_host(self._location):
            return "it is not a valid address; in a password, write / as %2F, ? as %3F and # as %23"
        try:
            with _connect(self._location) as container:
                if not container.streams.video:
                    return "it has no video stream"
                if len(container.streams.video) > 1 and not self._received:
                    log.warning(
                        "%s has %d video streams; only the first is read", self.name, len(container.streams.video)
                    )
                aspect = PixelAspect(container.streams.video[0])
                for index, picture in enumerate(self._pictures(container)):
                    if index == 0:
                        converter = Converter(picture, self.name)
                        self.reconnections += bool(self._received)
                    if container.format.name in _JPEG_FORMATS:
                        picture.pts = None  # FFmpeg has made it up, at 25 a second
                    time_s = self._clock.time_s(picture, index)
                    self._offer(_Decoded(self._received, time_s, picture, aspect.latest(), converter))
        except (av.ExitError, TimeoutError):
            return "it does not answer"
        except av.FFmpegError as error:
            return str(error.strerror)
        except (OSError, http.client.HTTPException) as error:
            return str(getattr(error, "reason", None) or error)
        return "the stream ended"

    def _pictures(self, container: "InputContainer") -> Iterator["VideoFrame"]:
        import av

        stream = container.streams.video[0]
        stream.thread_type, stream.codec_context.thread_count = "AUTO", min(_MAX_THREADS, core_count())
        for packet in itertools.chain(packets_of(container, [stream]), [None]):
            if self._closed.is_set():
                return
            try:
                yield from stream.decode(packet)
            except av.InvalidDataError:  # usual after a loss or on joining; the next key frame mends it
                continue

    def _offer(self, decoded: _Decoded) -> None:
        self._received += 1
        if decoded.number % self._every == 0:
            with self._changed:
                self.dropped += self._newest is not None
                self._newest = decoded
                self._changed.notify_all()


class _Clock:
    """The stream's own times, joined by the wall clock where they restart, jump or are missing."""

    def __init__(self) -> None:
        self._last: tuple[float | None, float] | None = None  # by the stream, and by the wall
        self._time_s = 0.0

    def time_s(self, picture: "VideoFrame", index: int) -> float:
        """`index` counts from the start of the connection."""
        stamp_s, now_s = None if picture.pts is None else picture.time, time.monotonic()
        if self._last:
            last_stamp_s, waited_s = self._last[0], now_s - self._last[1]
            step_s = stamp_s - last_stamp_s if index and stamp_s is not None and last_stamp_s is not None else 0
            self._time_s += step_s if 0 < step_s < waited_s + _MAX_DRIFT_S else waited_s
        self._last = stamp_s, now_s
        return self._time_s


def _is_camera(name: str) -> bool:
    return bool(re.fullmatch(r"/dev/(video\d+|v4l/by-(id|path)/.+)", name))


def _arrived(response: http.client.HTTPResponse, most: int) -> bytes:
    """It does not wait for a full buffer. A failure ends the stream, since PyAV would print its traceback."""
    try:
        return response.read1(most)
    except (OSError, http.client.HTTPException):
        return b""


@contextmanager
def _connect(location: str) -> Iterator["InputContainer"]:
    import av

    scheme, _, rest = location.partition(":")
    # Over UDP, packets are lost whenever this process is busy. FFmpeg would study a stream for 5 s by default.
    options = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000", "fpsprobesize": "0"}
    timeouts_s = (_OPEN_TIMEOUT_S, _SILENCE_S)
    with ExitStack() as stack:
        if _is_camera(location):
            container = av.open(location, "r", format="v4l2", timeout=timeouts_s)
        elif scheme in ("http", "https"):  # through Python, which checks certificates as it does for files
            response = stack.enter_context(cameras.connect(location, _SILENCE_S))
            start = response.peek(1)
            kind = "mjpeg" if cameras.is_multipart(response) or start.startswith(b"\xff\xd8") else None
            options |= {"format_whitelist": f"{CONTAINERS},mjpeg", **({"probesize": "32"} if kind else {})}
            stream = SimpleNamespace(read=functools.partial(_arrived, response))
            container = av.open(stream, "r", format=kind, options=options, metadata_errors="replace")
        else:
            address = f"{scheme.lower()}:{rest}"
            container = av.open(address, "r", options=options, timeout=timeouts_s, metadata_errors="replace")
        with container:
            yield container
