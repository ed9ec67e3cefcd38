"""Tries a file on real photos: whether its boxes make sense as they are read, and whether it can take a batch."""

from collections.abc import Sequence

import numpy as np

from dalidet.boxes import BoxFormat, corners_of, layout_of
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Array, Candidates
from dalidet.pipelines.models.onnx.reading import Reading
from dalidet.pipelines.models.onnx.session import SessionRunner

_COMPARED = 20  # the best candidates of a photo
_SCORE_TOLERANCE, _EDGE_TOLERANCE = 0.02, 0.005  # the edge's as a share of the canvas; enough for an fp16 file
_MIN_SHARE = 0.75  # that must agree, since near ties may fall either way in a top-k


class Probe:
    def __init__(self, run: SessionRunner, reading: Reading, photos: Array, fixed_batch: int | None) -> None:
        self._run, self._reading, self._photos = run, reading, photos
        self._canvas_hw = (photos.shape[2], photos.shape[3])
        self._alone = [self._candidates([index] * (fixed_batch or 1))[0] for index in range(len(photos))]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for found in self._alone for rows in found[:3])

    @property
    def rows(self) -> int:
        """The most candidates that a photo has."""
        return max(len(found.scores) for found in self._alone)

    def misreading(self) -> str | None:
        """Why the outputs cannot mean what the head and the box format take them to mean."""
        boxes, scores, classes = (np.concatenate([found[field] for found in self._alone]) for field in range(3))
        real = scores > 0
        if doubt := self._reading.head.doubt(self._reading.outputs):
            return doubt
        if not real.any():
            return None
        if (classes[real] % 1 > 0).any():
            return "its class ids are not whole numbers"
        if doubt := _misplaced(boxes[real], self._reading.box_format, self._canvas_hw):
            return doubt
        if self._reading.head.needs_nms and scores[real].max() > 1.01:
            return f"its scores reach {scores[real].max():.3g}, not 1"
        return None

    @property
    def sees_something(self) -> bool:
        """If not, a batch cannot be checked: a slot that is left empty looks right."""
        return any((found.scores > 0).any() for found in self._alone)

    def batch_fault(self, size: int) -> str | None:
        """How the answers in the slots of a batch depart from those for each photo alone."""
        both_seen = all((found.scores > 0).any() for found in self._alone)
        for first in range(1 if both_seen else 2):
            photos = [(first + slot) % 2 for slot in range(size)]
            try:
                answers = self._candidates(photos)
            except (InputError, IndexError, ValueError):  # the last two for outputs that do not grow with the batch
                return f"it does not run on a batch of {size}"
            for slot, (photo, found) in enumerate(zip(photos, answers, strict=True), 1):
                if not (self._holds(found, self._alone[photo]) and self._holds(self._alone[photo], found)):
                    return f"image {slot} of a batch of {size} gets other boxes than it gets alone"
        return None

    def _candidates(self, photos: Sequence[int]) -> list[Candidates[Array]]:
        arrays = self._run(self._photos[photos])
        head, outputs = self._reading.head, self._reading.outputs
        with np.errstate(all="ignore"):
            if len(photos) == 1:  # whose outputs may lack a batch axis
                return [head.compute(outputs, arrays)]
            slots = [{name: np.atleast_1d(rows)[slot:] for name, rows in arrays.items()} for slot in range(len(photos))]
            return [head.compute(outputs, slot) for slot in slots]

    def _holds(self, found: Candidates[Array], expected: Candidates[Array]) -> bool:
        sides = (corners_of(one.boxes, self._reading.box_format, self._canvas_hw) for one in (found, expected))
        boxes, wanted = sides
        best = np.argsort(-expected.scores, kind="stable")[:_COMPARED]
        best = best[expected.scores[best] > 0]
        twins = np.isclose(boxes, wanted[best, None], rtol=0, atol=_EDGE_TOLERANCE * max(self._canvas_hw)).all(axis=2)
        twins &= np.isclose(found.scores, expected.scores[best, None], rtol=0, atol=_SCORE_TOLERANCE)
        return not len(best) or twins.any(axis=1).mean() >= _MIN_SHARE


def _misplaced(boxes: Array, box_format: BoxFormat, canvas_hw: tuple[int, int]) -> str | None:
    """Each rule is one that no detector breaks, not even one with random weights."""
    with np.errstate(all="ignore"):
        corners = corners_of(boxes, box_format, canvas_hw)
        centres = (corners[:, :2] + corners[:, 2:]) / 2 / canvas_hw[::-1]
    if np.median(np.abs(corners).max(axis=1)) < 4:
        return "most boxes lie within 4 pixels of the origin"
    if (np.abs(centres - 0.5) > 1).any(axis=1).mean() > 0.5:
        return "most boxes lie far outside the image"
    if (corners[:, 2:] < corners[:, :2] - 1).any(axis=1).mean() > 0.5:
        return "most boxes have a negative width or height"
    # On a small canvas, an untrained YOLO's boxes are all wider than that.
    is_spread = len(boxes) >= 50 and centres.std(axis=0).min() > 0.1 and min(canvas_hw) >= 256
    if layout_of(box_format)[0] != "xyxy" and is_spread and (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.98:
        return "its boxes look like corners"
    return None
