"""Checks decoding, resize and normalisation, on the pixels that the server gives its detector."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from dalidet.admit.lane import QUICK_PIXELS
from dalidet.client.metrics.verdicts.verdict import PixelDifference
from dalidet.client.verification.references.reference import Framed, Pixels, Reference
from dalidet.detections import Arrays

# Mean differences, in levels of 255. Two right implementations are about 0.3 apart.
_MAX_DIFFERENCE = 2.0
_MAX_BIAS = 1.0
_BORDER = 2  # pixels left out: libraries treat a filter's overhang differently


class Finding(NamedTuple):
    stage: str
    message: str  # the cause, in one clause
    evidence: str = ""


def framed_by_server(outputs: Arrays) -> Framed:
    height, width, scale_x, scale_y, left, top = outputs["GEOMETRY"].tolist()
    content_hw = (round(height * scale_y), round(width * scale_x))
    return Framed(outputs["PIXELS"].astype(np.float32), (int(height), int(width)), content_hw, (int(left), int(top)))


def probe_image(canvas_hw: tuple[int, int]) -> Image.Image:
    """Large, colourful, finely detailed and of another shape than the canvas: it shows what a data set may hide.

    For a large canvas it is a strip, since a picture of more pixels would be resized by the slow lane, not by DALI.
    """
    random = np.random.default_rng(0)
    width = round(canvas_hw[1] * 3.3)
    height = min(round(canvas_hw[0] * 2.1), QUICK_PIXELS // width)
    colours = Image.fromarray(random.integers(50, 206, (4, 6, 3), np.uint8)).resize((width, height))
    detail = random.integers(-40, 41, (height, width, 1), np.int16)
    return Image.fromarray((np.asarray(colours) + detail).clip(0, 255).astype(np.uint8))


class PixelCheck:
    def __init__(self, reference: Reference) -> None:
        self.differences: list[PixelDifference] = []  # of each image whose pixels could be compared
        self._reference = reference
        black, white = (
            reference.pixels_at(Image.new("RGB", (8, 8), name), (8, 8))[:, :1, :1] for name in ("black", "white")
        )
        self._black, self._level = black, (white - black) / 255
        wide, tall = (reference.prepare(Image.new("RGB", size)) for size in ((300, 200), (200, 300)))
        self._keeps_shape = wide.content_hw != tall.content_hw

    def __call__(self, image: Image.Image, served: Framed, own: Framed) -> Finding | None:
        if served.original_hw != own.original_hw:
            height, width = served.original_hw
            sizes = f"it sees {width} x {height} pixels, and the reference sees {image.width} x {image.height}"
            return Finding("decoding", "the server decodes an image to another size than the reference does", sizes)
        content = served.pixels[:, *served.region]
        if content.shape[1:] != served.content_hw or not content.size:
            return Finding("resize", "the server reports a place for the image that is outside the model's input")
        if shape := self._check_shape(served, own):
            return shape
        if min(served.content_hw) <= 2 * _BORDER:
            return self._check_padding(served)
        found, expected = (
            self._in_levels(pixels)[:, _BORDER:-_BORDER, _BORDER:-_BORDER]
            for pixels in (content, self._reference.pixels_at(image, served.content_hw))
        )
        if np.isfinite(apart := np.abs(found - expected)).all():
            self.differences.append(PixelDifference(float(apart.mean()), float(apart.max())))
        return _compare(found, expected) or self._check_padding(served)

    def side_by_side(self, image: Image.Image, served: Framed, own: Framed) -> tuple[Pixels, Pixels]:
        """The server's input and the one that it should be, in levels of 255. Their sizes may differ."""
        expected = own.pixels
        fits = served.pixels[:, *served.region].shape[1:] == served.content_hw and min(served.content_hw) > 0
        if served.original_hw == own.original_hw and fits and not self._check_shape(served, own):
            expected = np.empty_like(served.pixels)
            expected[:] = self._reference.padding[:, None, None]
            expected[:, *served.region] = self._reference.pixels_at(image, served.content_hw)
        return self._in_levels(served.pixels), self._in_levels(expected)

    def _in_levels(self, pixels: Pixels) -> Pixels:
        return np.asarray((pixels - self._black) / self._level)

    def _check_shape(self, served: Framed, own: Framed) -> Finding | None:
        """Finds stretching where the reference pads, or the reverse. Another size of canvas is no fault."""
        rounding = 0.01 + 1 / min(served.content_hw)
        if abs(_distortion(served) - _distortion(own)) <= rounding:
            return None
        if self._keeps_shape and abs(_distortion(served)) > rounding:
            return Finding("resize", "the server stretches the image, and the reference keeps its aspect ratio")
        if not self._keeps_shape and served.content_hw != served.pixels.shape[1:]:
            return Finding("resize", "the server pads the image, and the reference stretches it")
        return None

    def _check_padding(self, served: Framed) -> Finding | None:
        outside = np.ones(served.pixels.shape[1:], bool)
        outside[served.region] = False
        error = (served.pixels[:, outside] - self._reference.padding[:, None]) / self._level[:, 0]
        if error.size and not (apart := np.abs(error).mean()) <= _MAX_BIAS:
            return Finding("resize", "the padding around the image has another colour than the reference's", _by(apart))
        return None


def _distortion(framed: Framed) -> float:
    return math.log(framed.content_hw[0] * framed.original_hw[1] / (framed.content_hw[1] * framed.original_hw[0]))


def _compare(found: Pixels, expected: Pixels) -> Finding | None:
    """Names the stage that explains a difference between two CHW images, both in levels of 255."""
    if not np.isfinite(found).all():
        return Finding("normalisation", "the pixels that the model is given hold NaN or infinity")
    apart, bias = _apart(found, expected), (found - expected).mean(axis=(1, 2))
    if apart <= _MAX_DIFFERENCE and np.abs(bias).max() <= _MAX_BIAS:
        return None
    if found.std(axis=(1, 2)).max() > 0 and (colours := _explain_by_colour(found, expected, apart)):
        return colours
    if _apart(_coarse(found), _coarse(expected)) < max(_MAX_DIFFERENCE, apart / 2):
        return Finding(
            "resize", "the server resizes with another filter or antialiasing than the reference", _by(apart)
        )
    if _has_blank_edge(found) and not _has_blank_edge(expected) and found.std(axis=(1, 2)).max() > 0:
        return Finding("resize", "the image does not lie where the server reports it in the model's input")
    return Finding("decoding", "the server turns, mirrors or garbles the picture", _by(apart))


def _by(apart: float) -> str:
    return f"on a scale from 0 to 255, those pixels differ by {apart:.1f} on average"


def _explain_by_colour(found: Pixels, expected: Pixels, apart: float) -> Finding | None:
    """Describes the difference if it is one linear map of the colour at every pixel, as a wrong normalisation is."""
    step = 1 + found[0].size // 50_000
    served, own = (pixels.reshape(3, -1)[:, ::step].T.astype(float) for pixels in (found, expected))
    terms = np.column_stack([own, np.ones(len(own))])
    restored = np.column_stack([served, np.ones(len(own))])
    # Fitted from the server's side, so that the residue is in the reference's levels whatever the gain.
    residue = np.abs(restored @ np.linalg.lstsq(restored, own, rcond=None)[0] - own).mean()
    if residue > min(_MAX_DIFFERENCE, apart / 2):
        return None
    mixing = np.linalg.lstsq(terms, served, rcond=None)[0]
    if abs(mixing[2, 0]) > 3 * abs(mixing[0, 0]):
        return Finding("normalisation", "red and blue are swapped", "one model is given BGR pixels, and the other RGB")
    gains, offsets = np.diag(mixing), mixing[3]
    return Finding(
        "normalisation",
        "the server scales the colours with another mean or std than the reference",
        f"on a scale from 0 to 255, its three channels are the reference's times {np.round(gains, 2).tolist()} plus "
        f"{np.round(offsets, 1).tolist()}",
    )


def _apart(first: Pixels, second: Pixels) -> float:
    return float(np.abs(first - second).mean())


def _coarse(pixels: Pixels) -> Pixels:
    return np.stack([np.asarray(Image.fromarray(plane).resize((6, 6), Image.Resampling.BOX)) for plane in pixels])


def _has_blank_edge(pixels: Pixels) -> bool:
    return any(np.ptp(edge, axis=1).max() == 0 for edge in (pixels[:, -1], pixels[:, :, -1]))
