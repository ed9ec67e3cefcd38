"""The parts of the canvas that a network runs on, so that it spends little time on padding."""

import logging
import math
from collections.abc import Iterable

from dalidet.admit.shrink import resized_size
from dalidet.builds.card import Device, Preprocessing
from dalidet.builds.engines import ENGINES
from dalidet.pipelines.models import STRIDE, ModelSource, in_whole_cells

log = logging.getLogger(__name__)

Shapes = tuple[tuple[int, int], ...]

_SHORT_SIDES = (9 / 16, 2 / 3, 3 / 4)  # of video, of a camera's photo and of a phone's
_PHOTOS_HW = ((1200, 1200), (1200, 1600), (1200, 1800), (1600, 1200))
# Video, and photos both ways. A YOLO is so quick that more shapes would lose in small batches what they save in pixels.
_ASPECTS_HW = ((9, 16), (3, 4), (4, 3))
_ENOUGH_TRIED = 8  # shapes in a row that run, from the smallest up


def shapes_of(source: ModelSource, engine: str, device: Device) -> Shapes:
    """Smallest first. There are none where every image runs on the whole canvas."""
    settings, shapes = source.preprocessing, set[tuple[int, int]]()
    if settings.resize != "letterbox" or not settings.canvas_hw:
        return ()
    runs_program = ENGINES[engine].runs_program
    if source.stride and (runs_program or device == "cpu"):  # on a GPU, Triton's batches mix wide and tall images
        rectangles = _usual_rectangles if runs_program else _all_rectangles
        tried = rectangles(settings, source.stride) - {settings.canvas_hw}
        shapes = _that_run(source, tried) | {settings.canvas_hw}
        if tried and len(shapes) == 1:
            log.info("%s runs each image on the whole canvas, since it fails on smaller rectangles", source.name)
    elif source.masks_padding and runs_program:
        shapes = _own_shapes(settings) if settings.hides_padding else _canvas_shapes(*settings.canvas_hw)
    elif source.masks_padding and engine == "onnx" and device == "gpu" and settings.hides_padding:
        shapes = _covering_shapes(settings) | {settings.canvas_hw}
    return _smallest_first(shapes) if len(shapes) > 1 else ()


def _smallest_first(shapes: Iterable[tuple[int, int]]) -> Shapes:
    return tuple(sorted(shapes, key=lambda shape: (math.prod(shape), shape)))


def _all_rectangles(settings: Preprocessing, stride: int) -> set[tuple[int, int]]:
    """Every one that Ultralytics' `predict` may choose. They cost a CPU nothing, since it runs each image alone."""
    height, width = settings.largest_hw()
    wide = {(side, width) for side in range(stride, height, stride)}
    return wide | {(height, side) for side in range(stride, width, stride)}


def _usual_rectangles(settings: Preprocessing, stride: int) -> set[tuple[int, int]]:
    """Those that it chooses for the usual aspect ratios."""
    sizes_hw = (in_whole_cells(resized_size(aspect_hw, settings.model_dump()), stride) for aspect_hw in _ASPECTS_HW)
    return {size_hw for size_hw in sizes_hw if size_hw in _all_rectangles(settings, stride)}


def _that_run(source: ModelSource, shapes: Iterable[tuple[int, int]]) -> set[tuple[int, int]]:
    """Those above the last that fails. A head that keeps its 300 best cells fails on a sliver with fewer."""
    kept: list[tuple[int, int]] = []
    for shape_hw in _smallest_first(shapes):
        kept = [*kept, shape_hw] if len(kept) >= _ENOUGH_TRIED or source.runs_on(shape_hw) else []
    return set(kept)


def _own_shapes(settings: Preprocessing) -> set[tuple[int, int]]:
    """Those of usual photos at the checkpoint's own size, and those that hold any other image."""
    photos = {in_whole_cells(resized_size(size_hw, settings.model_dump())) for size_hw in _PHOTOS_HW}
    return photos | _covering_shapes(settings)


def _covering_shapes(settings: Preprocessing) -> set[tuple[int, int]]:
    """One that holds every wide image, and one that holds every tall one."""
    canvas_hw = settings.largest_hw()
    if not settings.edges:
        return {canvas_hw}
    wide_hw = in_whole_cells((min(settings.edges.shortest, canvas_hw[0]), canvas_hw[1]))
    return {wide_hw, (wide_hw[1], wide_hw[0])}


def _canvas_shapes(height: int, width: int) -> set[tuple[int, int]]:
    """The canvas, and it cut down to a few usual aspect ratios."""
    if height % STRIDE or width % STRIDE:
        return set()

    def short_side(long_side: int, share: float) -> int:
        return max(2, math.ceil(long_side * share / STRIDE)) * STRIDE

    wide = {(min(height, short_side(width, share)), width) for share in _SHORT_SIDES}
    tall = {(height, min(width, short_side(height, share))) for share in _SHORT_SIDES[1:]}
    return wide | tall | {(height, width)}
