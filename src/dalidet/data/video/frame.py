"""A video's frame, and how a decoded picture becomes one."""

import importlib.util
import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame


class Frame(NamedTuple):
    number: int  # from 0, in the order of display
    time_s: float
    rgb: NDArray[np.uint8]  # (height, width, 3), upright


class Orientation(NamedTuple):
    """What makes a stored picture upright: a swap of its axes, and then a direction along each."""

    is_sideways: bool
    steps_yx: tuple[int, int]

    @classmethod
    def of(cls, picture: "VideoFrame") -> "Orientation":
        a, b, _, c, d, *_ = display_matrix(picture)  # it shows the stored point (x, y) at (a x + c y, b x + d y)
        is_sideways = abs(b) > abs(a)
        step_y, step_x = (-1 if factor < 0 else 1 for factor in ((b, c) if is_sideways else (d, a)))
        return cls(is_sideways, (step_y, step_x))

    def upright(self, size_hw: tuple[int, int]) -> tuple[int, int]:
        return size_hw[::-1] if self.is_sideways else size_hw


class Converter:
    """Turns one stream's pictures to RGB by their own matrix and range, and upright as its first picture says."""

    def __init__(self, first: "VideoFrame") -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        self._turn = Orientation.of(first)

    def rgb(self, picture: "VideoFrame") -> NDArray[np.uint8]:
        stored = self._reformatter.reformat(picture, format="rgb24").to_ndarray()
        turned, (step_y, step_x) = stored.swapaxes(0, 1) if self._turn.is_sideways else stored, self._turn.steps_yx
        return np.ascontiguousarray(turned[::step_y, ::step_x], np.uint8)


def display_matrix(picture: "VideoFrame") -> tuple[int, ...]:
    """FFmpeg's nine fixed-point numbers."""
    matrix = picture.side_data.get("DISPLAYMATRIX")
    return struct.unpack_from("=9i", bytes(matrix)) if matrix else (1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)


def require_av(name: str) -> None:
    if not importlib.util.find_spec("av"):
        raise InputError(f"{name} is a video, which needs PyAV; install dalidet with its [video] extra")


def check_every(every: int) -> None:
    if every < 1:
        raise InputError(f"every must be at least 1, not {every}")
