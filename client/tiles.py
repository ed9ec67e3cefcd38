"""Sliced inference: a large picture is sent whole and as overlapping tiles, and the answers become one."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol

import numpy as np
from PIL import Image

from dalidet.admit import Refusal, check_length
from dalidet.admit.images import as_bitmap, decodable, opened, upright_rgb
from dalidet.admit.labels import encode_npy
from dalidet.admit.shrink import resized_size
from dalidet.builds.card import Card
from dalidet.client.rpc.connection import Inputs
from dalidet.client.rpc.dispatcher import Outcome, Tag
from dalidet.client.seams import View, Window, join
from dalidet.data.large_images import at_any_size
from dalidet.detections import Detections
from dalidet.errors import InputError, ServerError
from dalidet.thresholds import CONFIDENT

_OVERLAP = 0.25  # of a tile's side, at least
_WORTH_CUTTING = 1.25  # tiles' sides; a smaller picture is seen at nearly its own scale already
_VERY_FAR = 4  # times shrunk, which leaves a 32-pixel object smaller than a detector's finest stride
# Letter, the A series, Legal, Tabloid, and A4 on a scanner as wide as Letter. No camera has these shapes.
_PAPER_SHAPES = (11 / 8.5, math.sqrt(2), 14 / 8.5, 17 / 11, 11.69 / 8.5)
_NO_LABELS = encode_npy(np.zeros((0, 5), np.float32))


@dataclass(eq=False)
class _Picture(Generic[Tag]):
    tag: Tag
    windows: list[Window]  # the whole picture's, then the tiles'; none if it is not cut
    answers: dict[int, Outcome[Any]] = field(default_factory=dict)  # by index in `windows`
    has_failed: bool = False


class _Sender(Protocol):
    def run(self, work: Iterable[tuple[Tag, Inputs | InputError]]) -> Iterator[Outcome[Tag]]:
        """As `Dispatcher.run`."""


class Tiler:
    """Stands in for a dispatcher of the role `detect` or `evaluate`. It holds one decoded picture at a time."""

    def __init__(self, dispatcher: _Sender, card: Card) -> None:
        self._dispatcher = dispatcher
        self._card = card

    def run(self, work: Iterable[tuple[Tag, Inputs | InputError]]) -> Iterator[Outcome[Tag]]:
        """As `Dispatcher.run`. A picture fails if any of its requests does.

        A joined answer may have more rows than `max_detections`. Its latency is that of its slowest request.
        """
        requests = (request for tag, inputs in work for request in self._requests(tag, inputs))
        for outcome in self._dispatcher.run(requests):
            picture, index = outcome.tag
            if picture.has_failed:
                continue
            picture.answers[index] = outcome
            picture.has_failed = outcome.error is not None
            if picture.has_failed or not picture.windows:
                yield replace(picture.answers[index], tag=picture.tag)
            elif len(picture.answers) == len(picture.windows):
                yield _joined(picture)

    def _requests(
        self, tag: Tag, inputs: Inputs | InputError
    ) -> Iterator[tuple[tuple[_Picture[Tag], int], Inputs | InputError]]:
        try:
            pixels = None if isinstance(inputs, InputError) else at_any_size(lambda: self._decoded(inputs))
        except Refusal as refusal:
            yield (_Picture(tag, []), 0), InputError(f"IMAGE: {refusal}")
            return
        if pixels is None or isinstance(inputs, InputError):
            yield (_Picture(tag, []), 0), inputs
            return
        tiles = windows_of((pixels.height, pixels.width), tile_size_hw(self._card))
        picture = _Picture(tag, [(0, 0, *pixels.size), *tiles])
        yield (picture, 0), inputs
        labels = {"LABELS": _NO_LABELS} if "LABELS" in inputs else {}
        for index, window in enumerate(tiles, 1):
            if picture.has_failed:
                return
            yield (picture, index), {"IMAGE": as_bitmap(pixels.crop(window)), **labels}

    def _decoded(self, inputs: Inputs) -> Image.Image | None:
        """None for a picture that needs no tiles. Raises `Refusal` as the server would."""
        file = bytes(inputs["IMAGE"])
        check_length(file, self._card.limits.max_file_bytes)
        with opened(file, self._card.limits.max_pixels) as image:
            if max(image.size) <= _WORTH_CUTTING * min(tile_size_hw(self._card)):
                return None
            pixels = upright_rgb(decodable(file, image))
        return pixels if _shrinkage((pixels.height, pixels.width), self._card) > _WORTH_CUTTING else None


def tile_size_hw(card: Card) -> tuple[int, int]:
    """The size of a picture that the model sees pixel for pixel."""
    settings = card.preprocessing
    return (settings.edges.shortest,) * 2 if settings.edges else settings.fit_hw or settings.largest_hw()


def windows_of(size_hw: tuple[int, int], tile_hw: tuple[int, int]) -> list[Window]:
    """The fewest evenly spread tiles that cover the picture with enough overlap, row by row."""
    rows, columns = (_spans(side, min(side, tile)) for side, tile in zip(size_hw, tile_hw, strict=True))
    return [(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(rows, columns)]


def tile_count(size_hw: tuple[int, int], tile_hw: tuple[int, int]) -> int:
    """How many tiles `windows_of` gives, without making them."""
    return math.prod(map(_span_count, size_hw, tile_hw))


def advice_to_tile(size_hw: tuple[int, int], card: Card, found: Detections, *, is_page: bool = False) -> str | None:
    """A sentence for a picture that the server shrinks very far, if what it `found` there says that tiles may help.

    A model of pages has learned from whole ones, and loses a table that tiles cut. So a page, or a picture in the
    shape of a sheet of paper, needs objects that all fit in a tile. Another tall picture may be a cropped scan, and
    gets no advice if all its objects are larger than a tile.
    """
    if (times := _shrinkage(size_hw, card)) < _VERY_FAR:
        return None
    boxes = found.above(CONFIDENT).boxes_xyxy
    fits = (boxes[:, 2:] - boxes[:, :2] <= tile_size_hw(card)[::-1]).all(axis=1)
    if is_page or any(math.isclose(max(size_hw) / min(size_hw), shape, rel_tol=0.015) for shape in _PAPER_SHAPES):
        may_help = fits.any() and fits.all()
    else:
        may_help = size_hw[1] >= size_hw[0] or fits.any() or not len(fits)
    if not may_help:
        return None
    return (
        f"a picture of {size_hw[1]} x {size_hw[0]} pixels is shrunk {times:.0f} times for the model, "
        "so small objects may be missed; --tile looks at it in full size"
    )


def _shrinkage(size_hw: tuple[int, int], card: Card) -> float:
    resized_hw = resized_size(size_hw, card.preprocessing.model_dump())
    return max(side / resized for side, resized in zip(size_hw, resized_hw, strict=True))


def _spans(side: int, tile: int) -> list[tuple[int, int]]:
    starts = np.linspace(0, side - tile, _span_count(side, tile))
    return [(start, start + tile) for start in starts.round().astype(int).tolist()]


def _span_count(side: int, tile: int) -> int:
    return 1 + math.ceil(max(0, side - tile) / (tile * (1 - _OVERLAP)))


def _joined(picture: _Picture[Tag]) -> Outcome[Tag]:
    answers = [picture.answers[index] for index in range(len(picture.windows))]
    retries, version = sum(answer.retries for answer in answers), answers[0].model_version
    if any(answer.model_version != version for answer in answers):
        error = ServerError("two versions of the model answered the picture's tiles; send it again")
        return Outcome(picture.tag, error=error, retries=retries)
    whole, *tiles = map(View, picture.windows, (Detections.from_outputs(answer.outputs, {}) for answer in answers))
    outputs = {**answers[0].outputs, **join(whole, tiles).as_outputs()}  # the targets are the whole picture's
    return Outcome(picture.tag, outputs, None, max(answer.latency_ms for answer in answers), retries, version)
