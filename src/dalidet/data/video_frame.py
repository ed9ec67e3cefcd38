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


class Converter:
    """Turns one stream's pictures to RGB by their own matrix and range, and upright as its first picture says."""

    def __init__(self, first: "VideoFrame") -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        # The display matrix shows the stored point (x, y) at (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        self._is_sideways = abs(b) > abs(a)
        self._steps_yx = [-1 if factor < 0 else 1 for factor in ((b, c) if self._is_sideways else (d, a))]

    def rgb(self, picture: "VideoFrame") -> NDArray[np.uint8]:
        stored = self._reformatter.reformat(picture, format="rgb24").to_ndarray()
        turned = stored.swapaxes(0, 1) if self._is_sideways else stored
        return np.ascontiguousarray(turned[:: self._steps_yx[0], :: self._steps_yx[1]], np.uint8)


def require_av(name: str) -> None:
    if not importlib.util.find_spec("av"):
        raise InputError(f"{name} is a video, which needs PyAV; install dalidet with its [video] extra")


def check_every(every: int) -> None:
    if every < 1:
        raise InputError(f"every must be at least 1, not {every}")
