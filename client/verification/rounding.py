"""How far two answers of one build for one image may lie apart by rounding alone."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import match_boxes
from dalidet.builds.card import Card
from dalidet.client.metrics.agreement import thickened_iou
from dalidet.client.metrics.verdicts.twins import NMS_RIVAL_IOU, best_of, shape_errors
from dalidet.client.verification.detection_stages import BOX_TOLERANCE, SCORE_TOLERANCE, alike
from dalidet.detections import Detections

_EXACT_SCORE_TOLERANCE = 0.002
_EXACT_SHAPE_ERROR, _SHAPE_ERROR = 0.05, 0.3


class Rounding:
    """fp32 on a CPU is all but exact. fp16 is not, nor is a GPU's fp32: each batch size has its own kernels, and a
    near tie in NMS, a top-k, a choice of class or at a score threshold may fall either way.
    """

    def __init__(self, card: Card, answers: Iterable[Detections | None]) -> None:
        self._exact = (card.device, card.precision) == ("cpu", "fp32")
        self._score_tolerance = _EXACT_SCORE_TOLERANCE if self._exact else SCORE_TOLERANCE["fp16"]
        self._box_tolerance = BOX_TOLERANCE["fp32" if self._exact else "fp16"]
        self._max_detections = card.max_detections
        # A threshold inside the model is unknown, but no higher than this.
        self._threshold = min((float(one.scores.min()) for one in answers if one), default=0.0)

    def differ(self, first: Detections | None, second: Detections | None, size_hw: tuple[int, int]) -> bool:
        """Whether half of either's best detections are missing from the other. None stands for NaN."""
        if first is None or second is None:
            return first is not second
        kept = (self._kept(one, other, size_hw) for one, other in ((first, second), (second, first)))
        return any(one.size and one.mean() <= 0.5 for one in kept)

    def too_many(self, differing: int, answers: int) -> bool:
        return differing >= (2 if self._exact else max(3, answers / 4))

    def _kept(self, one: Detections, other: Detections, size_hw: tuple[int, int]) -> NDArray[np.bool_]:
        """For each of the best detections of `one`, whether `other` has it. Those at the cut-off are no evidence."""
        best = best_of(one)
        in_place, in_class = alike(best, other, self._score_tolerance, self._box_tolerance * max(size_hw))
        rivals = match_boxes(
            best.boxes_xyxy, other.boxes_xyxy, allowed=in_class, measure=thickened_iou, least=NMS_RIVAL_IOU
        ).fits
        fits = in_place & in_class if self._exact else in_place | rivals
        rows, columns = np.nonzero(fits)
        errors = shape_errors(best[rows], other[columns], size_hw)
        fits[rows, columns] = errors <= (_EXACT_SHAPE_ERROR if self._exact else _SHAPE_ERROR)
        kept = fits.any(axis=1)
        cut_off = other.scores.min() if len(other) == self._max_detections else self._threshold
        return np.asarray(kept[kept | (best.scores > cut_off + self._score_tolerance)])
