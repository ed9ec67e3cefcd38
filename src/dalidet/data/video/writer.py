"""Writes frames to an H.264 file, each at its own time."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dalidet.data.video.frame import require_av
from dalidet.errors import InputError
from dalidet.interfaces import Resource

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import OutputContainer
    from av.video.stream import VideoStream

_TICK_S = Fraction(1, 90_000)
_LEAST_TICKS = 90  # Matroska counts milliseconds
_USUAL_STEP_S = Fraction(1, 25)
_MAX_PAUSE_S = 3600  # an MP4 file cannot hold one of seven hours
_BT709, _LIMITED_RANGE = 1, 1  # as H.264 and FFmpeg number them
_CONTAINERS = {".mov": "mov", ".mkv": "matroska"}
_FRAGMENTS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter(Resource):
    """MOV or MKV by the suffix of `path`, and otherwise MP4. With no frame there is no file.

    Times count from the first frame, to whose size the others are scaled. A time that does not rise becomes the next
    possible one, and a pause of over an hour lasts a second.
    With `is_live` an MP4 is written in fragments, so that it plays up to its last second if it is never closed.
    """

    def __init__(self, path: str | Path, *, is_live: bool = False) -> None:
        require_av(str(path))
        from av.video.reformatter import VideoReformatter

        self._path, self._is_live = Path(path), is_live
        self._reformatter = VideoReformatter()
        self._open: tuple[OutputContainer, VideoStream] | None = None
        self._origin_s, self._last_s = 0.0, -math.inf
        self._last_tick, self._step_ticks = -_LEAST_TICKS, round(_USUAL_STEP_S / _TICK_S)

    def write(self, rgb: NDArray[np.uint8], time_s: float) -> None:
        import av

        if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
            raise InputError(f"a frame is uint8 of shape (height, width, 3), not {rgb.dtype} of shape {rgb.shape}")
        with self._faults_named():
            container, stream = self._open = self._open or self._start(*rgb.shape[:2])
            picture = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24"),
                stream.width,
                stream.height,
                stream.pix_fmt,
                dst_colorspace=_BT709,
                dst_color_range=_LIMITED_RANGE,
            )
            picture.pts, picture.time_base = self._tick_at(time_s), _TICK_S
            self._encode(container, stream, picture)

    def close(self) -> None:
        if self._open:
            (container, stream), self._open = self._open, None
            with self._faults_named(), container:
                self._encode(container, stream, None)

    def _tick_at(self, time_s: float) -> int:
        is_first = self._last_tick < 0
        if time_s - self._last_s > _MAX_PAUSE_S:
            self._origin_s = time_s - (0 if is_first else float(self._last_tick * _TICK_S) + 1)
        tick = max(round((time_s - self._origin_s) / _TICK_S), self._last_tick + _LEAST_TICKS)
        self._step_ticks = self._step_ticks if is_first else tick - self._last_tick
        self._last_s, self._last_tick = time_s, tick
        return tick

    def _encode(self, container: "OutputContainer", stream: "VideoStream", picture: "VideoFrame | None") -> None:
        for packet in stream.encode(picture):
            packet.duration = self._step_ticks  # which counts only for the last frame
            container.mux(packet)

    def _start(self, height: int, width: int) -> "tuple[OutputContainer, VideoStream]":
        import av

        self._path.write_bytes(b"")  # FFmpeg would meet a path that cannot be written only some frames later
        container = av.open(
            f"file:{self._path}",
            "w",
            format=_CONTAINERS.get(self._path.suffix.lower(), "mp4"),
            container_options={"movie_timescale": str(_TICK_S.denominator)} | (_FRAGMENTS if self._is_live else {}),
        )
        # With B-frames and a variable rate, an MP4's edit list can end before its last frames.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"} | ({"tune": "zerolatency"} if self._is_live else {})
        stream = container.add_stream("h264", options=options)
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # which has no odd sizes
        stream.time_base = stream.codec_context.time_base = _TICK_S
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT709, _LIMITED_RANGE
        return container, stream

    @contextlib.contextmanager
    def _faults_named(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None
