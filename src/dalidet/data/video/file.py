"""The frames of a video file, wherever it lies."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from dalidet.data.addresses import shown
from dalidet.data.remote.files import open_file
from dalidet.data.store import is_url
from dalidet.data.video.frame import Converter, Frame, check_every, require_av
from dalidet.data.video.structure import MatroskaWalk, is_cut
from dalidet.data.video.units import Irregular
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream

_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".lrv", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".flv", ".wmv", ".asf", ".mxf", ".dav", ".h264", ".h265", ".264", ".265", ".hevc"),
)
# Playlists are left out: under any name, they would make FFmpeg open the files and addresses that they list.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,gxf,ogg,nut,rm,wtv,dv,ivf,yuv4mpegpipe,dhav,ifv,"
    "h264,hevc,vvc,av1,obu,m4v,mpegvideo,vc1,dirac,dnxhd"
)


class Keyframe(NamedTuple):
    packets_before: int
    number: int
    pts: int


class _Broken(Exception):
    """The video cannot be read beyond this point; the message says what it is."""


def is_video(name: str | Path) -> bool:
    """By the suffix of a path or URL."""
    return shown(str(name)).lower().endswith(_SUFFIXES)


def holds_video(file: IO[bytes]) -> bool:
    """Whether FFmpeg decodes a frame of it. Opening is not enough: any bytes may look like a bare stream by chance."""
    import av

    try:
        with demuxed(file, "") as (container, stream):
            return any(not picture.is_corrupt for picture in itertools.islice(container.decode(stream), 2))
    except (InputError, av.FFmpegError):
        return False


def frames(location: str | Path, every: int = 1, start: int = 0) -> Iterator[Frame]:
    """The frames from number `start` on whose numbers are multiples of `every`.

    A cut or damaged file raises `InputError` after its good frames.
    """
    check_every(every)
    with opened(location) as file:
        yield from frames_in(file, shown(str(location)), every, start)


def frames_in(file: IO[bytes], name: str, every: int, start: int, keyframe: Keyframe | None = None) -> Iterator[Frame]:
    """As `frames`. What comes before `keyframe` is passed over without decoding."""
    count = first = keyframe.number if keyframe else 0
    try:
        with demuxed(file, name) as (container, stream):
            for number, picture in enumerate(_pictures(container, stream, file, keyframe), first):
                if number == first:
                    converter = Converter(picture)
                if number >= start and number % every == 0:
                    yield Frame(number, _time_s(picture, number, stream), converter.rgb(picture))
                count += 1
    except _Broken as fault:
        where = f"after frame {count - 1}" if count else "before its first frame"
        raise InputError(f"{name} is {fault} {where}") from None
    if not count:
        raise InputError(f"{name} holds no frames")


def opened(location: str | Path) -> IO[bytes]:
    require_av(shown(str(location)))
    try:
        return open_file(str(location)) if is_url(str(location)) else Path(location).open("rb")
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}") from None


@contextmanager
def demuxed(file: IO[bytes], name: str, **decoding: str) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """From the file's start, with its first video stream. `decoding` holds options of FFmpeg's decoders."""
    import av

    try:
        file.seek(0)
        container = av.open(
            file, "r", options=decoding, container_options={"format_whitelist": _CONTAINERS}, metadata_errors="replace"
        )
    except (av.FFmpegError, OSError):
        if is_cut(file):
            raise InputError(f"{name} is cut short and lacks its index, without which no frame can be read") from None
        raise InputError(f"{name} is damaged, unfinished or no video in a container that is read") from None
    with container:
        yield container, _video_stream(container, name)


def whole_packets(
    container: "InputContainer", stream: "VideoStream", file: IO[bytes]
) -> Iterator["Packet[VideoStream]"]:
    """The packets that hold data. A cut or damaged file raises `Irregular` after its good ones."""
    walk = MatroskaWalk(file)
    for packet in container.demux(stream):
        if packet.is_corrupt or not walk.is_sound(packet.pos or 0):
            raise Irregular("it is cut short or damaged")
        if packet.size:
            yield packet
    if not walk.is_sound() or is_cut(file):
        raise Irregular("it is cut short or damaged")


def _video_stream(container: "InputContainer", name: str) -> "VideoStream":
    from av.stream import Disposition

    stream = next((one for one in container.streams.video if not one.disposition & Disposition.attached_pic), None)
    if stream is None:
        raise InputError(f"{name} holds no video stream")
    if not stream.codec_context:
        raise InputError(f"{name} has a video codec that FFmpeg cannot decode")
    stream.thread_type = "AUTO"
    return stream


def _pictures(
    container: "InputContainer", stream: "VideoStream", file: IO[bytes], keyframe: Keyframe | None
) -> Iterator["VideoFrame"]:
    import av

    pictures = _decoded(container, stream, file, keyframe.packets_before if keyframe else 0)
    if keyframe:
        pictures = itertools.dropwhile(lambda one: (one.pts or 0) < keyframe.pts, pictures)
    try:
        for picture in pictures:
            if picture.is_corrupt:
                raise _Broken("damaged")
            yield picture
    except (av.FFmpegError, OSError):
        raise _Broken("cut short" if is_cut(file) else "damaged") from None


def _decoded(container: "InputContainer", stream: "VideoStream", file: IO[bytes], skip: int) -> Iterator["VideoFrame"]:
    last_dts = None
    try:
        for packet in itertools.islice(whole_packets(container, stream, file), skip, None):
            last_dts = packet.dts
            yield from stream.decode(packet)
    except Irregular:
        # A lost frame may belong before one that is shown after the last packet, whose number would then be wrong.
        held = stream.decode(None)
        yield from (one for one in held if last_dts is not None and one.pts is not None and one.pts <= last_dts)
        raise _Broken("cut short" if is_cut(file) else "cut short or damaged") from None
    yield from stream.decode(None)


def _time_s(picture: "VideoFrame", number: int, stream: "VideoStream") -> float:
    if picture.pts is None or not stream.time_base:
        return float(number / (stream.guessed_rate or 25))
    return float(picture.pts * stream.time_base)
