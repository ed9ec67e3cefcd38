"""A video's frame, and how a decoded picture becomes one."""

import functools
import importlib.util
import struct
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.stream import VideoStream

_SQUARE = Fraction(1)
_MAX_PIXEL_ASPECT = 8  # beyond which the tag is a mistake
# FFmpeg's numbers for the colour matrices that it cannot convert.
_UNREAD_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_MATRICES, _UNTAGGED = (1, 4, 5, 6, 7, 9), 2
PQ, HLG = 16, 18  # FFmpeg's numbers for the two curves of HDR
_WHITE_NITS = 203  # of paper in HDR, by ITU-R BT.2408
_KNEE = 0.6  # of that white. Brighter light is squeezed into what is left
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_BT709 = 1
_TABLE_SIDE = 52  # a point for every fifth level


class Frame(NamedTuple):
    number: int  # from 0, in the order of display
    time_s: float
    rgb: NDArray[np.uint8]  # (height, width, 3), as it is shown: upright, and in square pixels
    stream: int = 0  # among its file's video streams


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
    """Turns one stream's pictures to RGB by their own tags, and upright as its first picture says."""

    def __init__(self, first: "VideoFrame", name: str) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter, self._name = VideoReformatter(), name
        self._turn = Orientation.of(first)

    def rgb(self, picture: "VideoFrame", pixel_aspect: Fraction = _SQUARE) -> NDArray[np.uint8]:
        """The stored width is scaled to make the pixels square. Raises `InputError` for a rare colour matrix."""
        if matrix := _UNREAD_MATRICES.get(picture.colorspace):
            raise InputError(
                f"{self._name} has the colour matrix {matrix}, which FFmpeg cannot turn to RGB; "
                "export it with BT.709, BT.601 or the usual BT.2020"
            )
        if picture.colorspace not in _MATRICES and not picture.format.is_rgb:
            picture.colorspace = _UNTAGGED  # some cameras write a reserved number
        width = shown_width(picture.width, pixel_aspect)
        stored = self._reformatter.reformat(picture, width, format="rgb24").to_ndarray()
        if picture.color_trc in (PQ, HLG):
            table = _tone_map(picture.color_trc, is_wide=picture.color_primaries != _BT709)
            stored = np.array(Image.fromarray(stored).filter(table))
        turned, (step_y, step_x) = stored.swapaxes(0, 1) if self._turn.is_sideways else stored, self._turn.steps_yx
        return np.ascontiguousarray(turned[::step_y, ::step_x], np.uint8)


@functools.cache
def _tone_map(curve: int, *, is_wide: bool) -> ImageFilter.Color3DLUT:
    """From HDR to ordinary video, by the formulas of ITU-R BT.2100. FFmpeg's own table takes seconds to make."""
    levels = np.linspace(0, 1, _TABLE_SIDE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], axis=-1)  # red changes fastest
    if curve == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene * (scene @ _BT2020_LUMA)[..., None] ** 0.2
    light = np.maximum(nits @ _BT2020_TO_BT709.T if is_wide else nits, 0) / _WHITE_NITS
    # All three colours are dimmed alike, which keeps the hue. Their maximum has a crease that the table cannot follow.
    excess = np.maximum(np.mean(light**4, axis=-1, keepdims=True) ** 0.25 - _KNEE, 0)
    dimmed = light * (_KNEE + (1 - _KNEE) * excess / (1 - _KNEE + excess)) / (_KNEE + excess)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (np.minimum(dimmed, 1) ** (1 / 2.4)).astype(np.float32))


def shown_width(stored_width: int, pixel_aspect: Fraction) -> int:
    return max(1, round(stored_width * pixel_aspect))


class PixelAspect:
    """A pixel's width over its height. It is made before a stream's first packet is decoded."""

    def __init__(self, stream: "VideoStream") -> None:
        self._decoder, self._declared = stream.codec_context, stream.sample_aspect_ratio
        self._is_overruled = self._declared != self._decoder.sample_aspect_ratio

    def latest(self) -> Fraction:
        """As the decoder last met it, unless the container overrules that."""
        aspect = (self._declared if self._is_overruled else self._decoder.sample_aspect_ratio) or _SQUARE
        return aspect if 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT else _SQUARE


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
