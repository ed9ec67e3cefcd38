"""One connection to a camera or a network stream: its packets, each with the time when it came."""

import http.client
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from dalidet.data.addresses import STREAM_SCHEMES, has_host, without_secrets
from dalidet.data.remote import cameras
from dalidet.data.video.containers.demuxing import CONTAINERS, packets_of
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

_OPEN_TIMEOUT_S, _SILENCE_S = 15.0, 10.0
_MAX_DRIFT_S = 5
_LEAST_STEP_S = 1e-5
_JPEG_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe")
_FROZEN = "its picture has stopped"
_NO_ADDRESS = "it is not a valid address; in a password, write / as %2F, ? as %3F and # as %23"


def is_live(name: str) -> bool:
    """By its name alone, which does not tell a web camera from a file."""
    return name.lower().startswith(STREAM_SCHEMES) or _is_camera(name)


class Arrival(NamedTuple):
    stamp_s: float | None  # the frame's time by the stream's own clock, if it has one
    utc_s: float  # since 1970
    steady_s: float  # by `time.monotonic`


class LivePacket(NamedTuple):
    packet: "Packet[VideoStream]"
    arrival: Arrival


class Feed(NamedTuple):
    stream: "VideoStream"  # the first video stream
    packets: Iterator[LivePacket]  # in the order of decoding
    stream_count: int


class Clock:
    """Seconds from the first frame: the stream's own times or, where they jump or are missing, those of arrival."""

    def __init__(self) -> None:
        self._last: Arrival | None = None
        self._time_s = 0.0

    def time_s(self, arrival: Arrival) -> float:
        if last := self._last:
            waited_s = max(arrival.steady_s - last.steady_s, _LEAST_STEP_S)
            step_s = 0 if arrival.stamp_s is None or last.stamp_s is None else arrival.stamp_s - last.stamp_s
            self._time_s += step_s if 0 < step_s < waited_s + _MAX_DRIFT_S else waited_s
        self._last = arrival
        return self._time_s

    def reconnect(self) -> None:
        """The next frame's stamp has nothing to do with the last."""
        self._last = self._last and self._last._replace(stamp_s=None)


@contextmanager
def open_feed(location: str) -> Iterator[Feed]:
    """Raises `InputError` if the source cannot be opened, fails, or sends no video for 10 s.

    The message is the cause alone. It never holds the address, as those of PyAV and urllib would.
    """
    import av

    if not has_host(location):
        raise InputError(_NO_ADDRESS)
    due_s = time.monotonic() + _OPEN_TIMEOUT_S  # of the next packet of video

    def is_frozen() -> bool:
        return time.monotonic() > due_s

    def packets(container: "InputContainer", stream: "VideoStream") -> Iterator[LivePacket]:
        nonlocal due_s
        has_times = container.format.name not in _JPEG_FORMATS  # for which FFmpeg makes them up, at 25 a second
        due_s = time.monotonic() + _SILENCE_S
        for packet in packets_of(container, list(container.streams)):  # sound too, or it would hide a freeze
            if packet.stream_index == stream.index:
                stamp_s = float(packet.pts * packet.time_base) if has_times and packet.pts is not None else None
                due_s = time.monotonic() + _SILENCE_S
                yield LivePacket(packet, Arrival(stamp_s, time.time(), time.monotonic()))
            elif is_frozen():
                break
        if is_frozen():
            raise InputError(_FROZEN)

    try:
        with _connect(location, is_frozen) as container:
            if not (videos := container.streams.video):
                raise InputError("it has no video stream")
            if not videos[0].codec_context:
                raise InputError("it has a video codec that FFmpeg cannot decode")
            yield Feed(videos[0], packets(container, videos[0]), len(videos))
        return
    except (av.ExitError, TimeoutError):
        cause = "it does not answer"
    except av.FFmpegError as error:
        cause = str(error.strerror)
    except (http.client.InvalidURL, ValueError):
        cause = _NO_ADDRESS
    except http.client.HTTPException:
        cause = "its answer is not valid HTTP"
    except OSError as error:
        cause = without_secrets(str(getattr(error, "reason", None) or error))
    raise InputError(cause)  # out here, so that the first error is not chained to it


def _is_camera(name: str) -> bool:
    return bool(re.fullmatch(r"/dev/(video\d+|v4l/by-(id|path)/.+)", name))


def _arrived(response: http.client.HTTPResponse, most: int) -> bytes:
    """It does not wait for a full buffer. A failure ends the stream, since PyAV would print its traceback."""
    try:
        return response.read1(most)
    except (OSError, http.client.HTTPException):
        return b""


@contextmanager
def _connect(location: str, is_frozen: Callable[[], bool]) -> Iterator["InputContainer"]:
    import av

    scheme, _, rest = location.partition(":")
    # Over UDP, packets are lost whenever this process is busy. FFmpeg would study a stream for 5 s by default.
    options = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000", "fpsprobesize": "0"}
    timeouts_s = (_OPEN_TIMEOUT_S, _SILENCE_S)
    with ExitStack() as stack:
        if _is_camera(location):
            container = av.open(location, "r", format="v4l2", timeout=timeouts_s)
        elif scheme.lower() in ("http", "https"):  # through Python, which checks certificates as it does for files
            response = stack.enter_context(cameras.connect(location, _SILENCE_S))
            start = response.peek(1)
            kind = "mjpeg" if cameras.is_multipart(response) or start.startswith(b"\xff\xd8") else None
            options |= {"format_whitelist": f"{CONTAINERS},mjpeg", **({"probesize": "32"} if kind else {})}
            stream = SimpleNamespace(read=lambda most: b"" if is_frozen() else _arrived(response, most))
            container = av.open(stream, "r", format=kind, options=options, metadata_errors="replace")
        else:
            address = f"{scheme.lower()}:{rest}"
            container = av.open(address, "r", options=options, timeout=timeouts_s, metadata_errors="replace")
        with container:
            yield container
