"""The frames of a video file, wherever it lies."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from dalidet.data.addresses import shown
from dalidet.data.remote.files import open_file
from dalidet.data.store import is_url
from dalidet.data.video.animation import animated_frames, is_animated
from dalidet.data.video.containers.demuxing import MJPEG_SUFFIXES, demuxed, stream_indices
from dalidet.data.video.decoding import Keyframe, sound_pictures
from dalidet.data.video.frame import Converter, Frame, check_every, require_av
from dalidet.errors import InputError

Part = TypeVar("Part")

_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".lrv", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".flv", ".wmv", ".asf", ".mxf", ".dav", ".h264", ".h265", ".264", ".265", ".hevc", *MJPEG_SUFFIXES),
)


class Reading(NamedTuple):
    """What is wanted of one video stream."""

    file: IO[bytes]
    name: str  # for messages
    track: int  # FFmpeg's index, among all of the file's streams
    stream: int  # among its videos
    every: int
    start: int


def is_video(name: str | Path) -> bool:
    """By the suffix of a path or URL."""
    return shown(str(name)).lower().endswith(_SUFFIXES)


def stream_name(name: str, stream: int) -> str:
    """A file's first video stream has the file's own name."""
    return f"{name}#stream{stream + 1}" if stream else name


def holds_video(file: IO[bytes]) -> bool:
    """Whether FFmpeg decodes a frame of it. Opening is not enough: any bytes may look like a bare stream by chance."""
    import av

    try:
        with demuxed(file, "") as (container, stream):
            return any(not picture.is_corrupt for picture in itertools.islice(container.decode(stream), 2))
    except (InputError, av.FFmpegError):
        return False


def frames(location: str | Path, every: int = 1, start: int = 0) -> Iterator[Frame]:
    """The frames whose numbers are multiples of `every`, of each video stream in turn; of the first, from `start` on.

    A cut or damaged file raises `InputError` once, after all of its good frames.
    """
    return read_streams(location, every, start, frames_in)


def read_streams(
    location: str | Path, every: int, start: int, read: Callable[[Reading], Iterator[Part]]
) -> Iterator[Part | Frame]:
    """As `frames`, with what `read` makes of each stream. A fault in one does not keep the others from being read."""
    check_every(every)
    name, problems = shown(str(location)), []
    with _opened(location) as file:
        if is_animated(file):
            yield from animated_frames(file, name, every, start)
            return
        for stream, index in enumerate(stream_indices(file, name)):
            try:
                yield from read(Reading(file, stream_name(name, stream), index, stream, every, 0 if stream else start))
            except InputError as error:
                problems.append(str(error))
    if problems:
        raise InputError("; ".join(problems))


def frames_in(reading: Reading, keyframe: Keyframe | None = None) -> Iterator[Frame]:
    """What comes before `keyframe` is passed over without decoding."""
    converter = None
    for number, time_s, picture, pixel_aspect in sound_pictures(reading.file, reading.name, reading.track, keyframe):
        converter = converter or Converter(picture, reading.name)
        if number >= reading.start and number % reading.every == 0:
            yield Frame(number, time_s, converter.rgb(picture, pixel_aspect), reading.stream)


def _opened(location: str | Path) -> IO[bytes]:
    require_av(shown(str(location)))
    try:
        return open_file(str(location)) if is_url(str(location)) else Path(location).open("rb")
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}") from None
