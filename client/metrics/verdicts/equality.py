"""Whether two sides give the same answers, within rounding. Both tests here go by the twins of `twins.py`.

Rounding moves boxes and scores a little and either way, and decides near ties. `judge_agreement` allows for what a
server and its reference differ by, and so needs enough images: each of its measures sees one way in which a fault does
more. `have_equal_answers` is for two replays, and holds on any number of images: it allows no exception but a near tie.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalidet.client.metrics.agreement import is_flat
from dalidet.client.metrics.measures import BOXES, Measure
from dalidet.client.metrics.tables import Flags, Floats, Found, Tables
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES, Decision, share_interval, unseen_share
from dalidet.client.metrics.verdicts.liveness import FAINT
from dalidet.client.metrics.verdicts.twins import NMS_RIVAL_IOU, Pair, Twins, find_twins, twins_in
from dalidet.detections import Detections
from dalidet.tasks.keypoints import AREA_PER_BOX
from dalidet.thresholds import CONFIDENT

# For each measure: the most that rounding explains, and what more than that means. The comments have the worst of 19
# runs of default builds, on a CPU in fp32 and on an H200 in fp16: YOLOv8n, YOLO26n and DETR-R50 on 40 or 200 COCO
# images, and Table Transformer on 40 generated pages. In those, no image's error was above 0.21. For shapes they have
# the worst of YOLOv8n-seg and -pose on 40 COCO images and YOLO26n-obb on 10 from DOTA, against Ultralytics 8.4.190,
# on a CPU in fp32 only.
LIMITS = {
    "spoiled_images": (0.0025, "some images get another answer altogether"),  # 0
    "class_imbalance": (0.6, "one model all but lacks a class"),  # 0.28
    "unmatched_confident": (0.03, "confident detections have no match"),  # 0
    "unmatched": (0.12, "many detections have no match"),  # 0.001
    "vanished": (0.03, "one model has detections where the other has nothing"),  # 0
    "lost": (0.005, "the server loses detections, if only faint ones"),  # 0
    "lost_small": (0.02, "the server loses small detections"),  # 0
    "box_shift": (0.004, "the boxes are shifted or scaled"),  # 0.0002
    "box_error": (0.005, "the boxes are in other places"),  # 0.0003
    "box_error_p90": (0.03, "some boxes are far from their match"),  # 0.0008
    "score_error": (0.03, "the scores differ"),  # 0.0006
    "shape_error": (0.03, "the shapes differ"),  # 0.0009
    "shape_error_p90": (0.15, "some shapes differ widely"),  # 0.0044
}

CLEAR = 0.25  # a score at which users commonly show a detection

_LEAST_SCORE = 0.002  # twice the threshold at which AP is measured, so that no crossing of that one counts
_SPOILED = 0.35  # of an image's best detections, by `_image_errors`
_MANY_SPOILED = 0.2  # of the images
_FAR = 0.15  # of its size: a box whose edges are so far off on average is worth nothing
_MIN_WITH_DETECTIONS = 5  # images
_ENOUGH_IMAGES, _ENOUGH_DETECTIONS = 20, 200  # with fewer of both, the loss of 1 detection in 20 often goes unseen
_MAX_TIED_SCORE = 0.8  # no near tie decides about a detection that is surer
_CROWD = 4.0  # a sum of scores in one image
_CLASS_CUSHION = 0.5  # a sum of scores, which one near tie can move from a class to another

# For `have_equal_answers`, how close a twin must be, and how many must have one:
_SCORE_TOLERANCE = 0.02  # of the best score of either run
_CORNER_TOLERANCE, _CORNER_PIXELS = 0.01, 1.0  # of a box's longer side, and at least
_MIN_TWINS = 0.95  # of the detections


@dataclass(frozen=True)
class Margin:
    value: float
    limit: float


@dataclass(frozen=True)
class AgreementGate:
    """Passed if no margin is over its limit, on enough images. Failed only if many images are spoiled."""

    passed: bool
    outcome: Decision
    images: int
    images_with_detections: int  # on either side
    margins: dict[str, Margin]
    worst_image: float  # its error, from 0 to 1
    spoiled_at_most: float  # the share of such images that a fault may spoil, at 95%
    samples_to_settle: int | None
    # Of either side's confident detections: the share that the other has too, and their number.
    share: float | None
    detections: int
    floor: float
    interval: list[float] | None

    @property
    def differences(self) -> list[str]:
        """The measures that rounding does not explain."""
        return _over(self.margins)


def judge_agreement(pairs: Sequence[Pair]) -> AgreementGate:
    twins, images = _compared(find_twins(pairs)), len(pairs)
    errors = _image_errors(twins[twins.best])
    spoiled = int((errors > _SPOILED).sum())
    measures = {"spoiled_images": spoiled / max(1, images), **_measure_matches(twins, images), **_measure_errors(twins)}
    if any(pair.served.shapes.name != "boxes" for pair in pairs):
        measures |= _measure_shapes(twins)
    margins = {name: Margin(measures[name], limit) for name, (limit, _) in LIMITS.items() if name in measures}
    needed = MIN_IMAGES if (~twins.served).sum() >= _ENOUGH_DETECTIONS else _ENOUGH_IMAGES
    needed = max(needed, math.ceil(images * _MIN_WITH_DETECTIONS / max(1, len(errors))))

    outcome: Decision = "passed" if images >= needed and not _over(margins) else "not settled"
    if spoiled and share_interval(spoiled, len(errors))[0] > _MANY_SPOILED:
        outcome = "failed"
    matched = twins.has_twin[twins.scores >= CONFIDENT]
    return AgreementGate(
        passed=outcome == "passed",
        outcome=outcome,
        images=images,
        images_with_detections=len(errors),
        margins=margins,
        worst_image=float(errors.max(initial=0)),
        spoiled_at_most=float(share_interval(spoiled, images)[1]) if spoiled else unseen_share(max(1, images)),
        samples_to_settle=needed if images < needed else None,
        share=float(matched.mean()) if matched.size else None,
        detections=matched.size,
        floor=1 - margins["unmatched_confident"].limit,
        interval=[float(end) for end in share_interval(matched.sum(), matched.size)] if matched.size else None,
    )


def have_equal_answers(base: Tables, new: Tables, max_detections: int) -> bool:
    """Whether nearly every detection has a close twin, and the rest lost a near tie to a rival or a full list."""
    tolerance = _SCORE_TOLERANCE * max(one.found.scores.max(initial=0) for one in (base, new))
    twins = detections = 0
    for before, after in zip(base.found.by_image(base.images), new.found.by_image(new.images), strict=True):
        for one, other in ((before, after), (after, before)):
            clear = one[one.scores > tolerance]
            has_twin, has_rival = _close_twins_and_rivals(clear, other, tolerance, base.measure)
            cut_off = other.scores.min() if len(other) >= max_detections else 0
            if not (has_twin | has_rival | (clear.scores <= cut_off + tolerance)).all():
                return False
            twins += int(has_twin.sum())
            detections += len(clear)
    return twins >= _MIN_TWINS * detections


def _close_twins_and_rivals(one: Found, other: Found, tolerance: float, task: Measure) -> tuple[Flags, Flags]:
    """For each of `one`, whether it has a close twin, and whether `other` has a rival that scores as well."""
    same_class, lead = one.categories[:, None] == other.categories, one.scores[:, None] - other.scores
    reach = np.maximum(_CORNER_TOLERANCE * one.boxes_xywh[:, 2:].max(axis=1), _CORNER_PIXELS)
    in_place = np.abs(one.boxes_xyxy[:, None] - other.boxes_xyxy).max(axis=2) <= reach[:, None]
    close = same_class & in_place & (np.abs(lead) <= tolerance)
    partners, overlap = twins_in(_boxes_of(other), _boxes_of(one), among=close)
    has_twin = partners >= 0
    has_twin[partners >= 0] = _like_shapes(one[has_twin], other[partners[has_twin]], task)
    rivals = same_class & (overlap >= NMS_RIVAL_IOU) & (lead <= tolerance)
    return has_twin, np.asarray(rivals.any(axis=1))


def _boxes_of(found: Found) -> Detections:
    boxes, scores = found.boxes_xyxy.astype(np.float32), found.scores.astype(np.float32)
    return Detections(boxes, scores, found.categories.astype(np.int32))


def _like_shapes(one: Found, other: Found, task: Measure) -> Flags:
    """Row by row. An empty mask overlaps nothing, but it does equal itself. In a flat box, any shapes are alike."""
    alike = np.ones(len(one), bool)
    if task is not BOXES:
        assert one.shapes is not None and other.shapes is not None
        areas = AREA_PER_BOX * other.boxes_xywh[:, 2:].prod(axis=1)
        for row in np.flatnonzero(~is_flat(other.boxes_xyxy)):
            ours, theirs = one.shapes[[row]], other.shapes[[row]]
            alike[row] = (ours == theirs).all() or task.overlap(ours, theirs, areas[[row]]).item() >= task.alike
    return alike


def _over(margins: dict[str, Margin]) -> list[str]:
    return [name for name, margin in margins.items() if margin.value > margin.limit]


def _compared(twins: Twins) -> Twins:
    """Without the lone detections at the very bottom of the reference's scores, where a threshold may have cut."""
    expected = twins.scores[~twins.served]
    bottom = min(1.1 * expected.min(), np.quantile(expected, 0.1)) if expected.size else 0
    return twins[(twins.scores >= _LEAST_SCORE) & (twins.has_twin | (twins.scores >= bottom))]


def _image_errors(best: Twins) -> Floats:
    """For each image with detections, the share of its best scores that the two sides do not have in the same place.

    One near tie is excused on each side. An image of faint detections alone counts less, since those are unsteady.
    """
    if not len(best):
        return np.zeros(0)
    _, images = np.unique(best.images, return_inverse=True)
    totals = np.bincount(images, best.scores)
    closeness = (1 - np.maximum(np.abs(best.shifts).mean(axis=1) / _FAR, best.shape_errors)).clip(0)
    shared = np.bincount(images, np.minimum(best.scores, best.twin_scores) * closeness)
    tied = best.has_trace & ~best.has_twin & (best.scores < _MAX_TIED_SCORE)
    excused = np.zeros((len(totals), 2))
    np.maximum.at(excused, (images, best.served.astype(int)), best.scores * tied)
    cushion = CLEAR * min(1.0, float(np.median(totals)))
    return np.asarray((totals - shared - excused.sum(axis=1)) / (totals + cushion))


def _measure_matches(twins: Twins, images: int) -> dict[str, float]:
    return {
        "class_imbalance": _class_imbalance(twins),
        "unmatched_confident": _unmatched(twins[twins.scores >= CONFIDENT]),
        "unmatched": _unmatched(twins[twins.best | (twins.scores >= FAINT)]),
        "vanished": _vanished(twins[twins.scores >= CLEAR], images),
        "lost": _net_loss(twins),
        "lost_small": _net_loss(twins[twins.small]),
    }


def _class_imbalance(twins: Twins) -> float:
    """The largest share of a class's scores that one side lacks."""
    _, classes = np.unique(twins.class_ids, return_inverse=True)
    served, expected = (np.bincount(classes, twins.scores * side) for side in (twins.served, ~twins.served))
    return float((np.abs(served - expected) / (np.maximum(served, expected) + _CLASS_CUSHION)).max(initial=0))


def _unmatched(twins: Twins) -> float:
    """The share without a twin, leaving out the worst image: one crowd can be full of near ties."""
    alone = np.bincount(twins.images[~twins.has_twin])
    return float(alone.sum() - alone.max(initial=0)) / max(1, len(twins))


def _vanished(twins: Twins, images: int) -> float:
    """The share of images, less one, in which detections leave no trace. Near ties do that to both sides at once."""
    gone = twins[~twins.has_trace]
    one_sided = np.setxor1d(gone.images[gone.served], gone.images[~gone.served])
    return max(0, len(one_sided) - 1) / max(1, images)


def _net_loss(twins: Twins) -> float:
    """The share of the reference's that the server loses, beyond what near ties explain.

    Those add as many as they lose, give or take three standard errors.
    """
    lost, added = (int((side & ~twins.has_twin).sum()) for side in (~twins.served, twins.served))
    return max(0.0, lost - added - 3 * math.sqrt(2 * added + 1)) / max(1, int((~twins.served).sum()))


def _measure_errors(twins: Twins) -> dict[str, float]:
    """Of the reference's best detections that have a twin."""
    best = twins[twins.best & twins.has_twin & ~twins.served]
    box_errors = np.abs(best.shifts).mean(axis=1)
    return {
        "box_shift": max(abs(_quantile(edge, best, 0.5)) for edge in best.shifts.T),
        "box_error": _quantile(box_errors, best, 0.5),
        "box_error_p90": _quantile(box_errors, best, 0.9),
        "score_error": _quantile(np.abs(best.scores - best.twin_scores), best, 0.5),
    }


def _measure_shapes(twins: Twins) -> dict[str, float]:
    best = twins[twins.best & twins.has_twin & ~twins.served]
    errors = best.shape_errors
    return {"shape_error": _quantile(errors, best, 0.5), "shape_error_p90": _quantile(errors, best, 0.9)}


def _quantile(values: Floats, twins: Twins, share: float) -> float:
    """Each detection weighs as much as it scores, and in a crowd less, so that no one image decides."""
    if not values.size:
        return 0.0
    weights = twins.scores / np.maximum(1, np.bincount(twins.images, twins.scores) / _CROWD)[twins.images]
    order = np.argsort(values)
    reached = weights[order].cumsum()
    return float(values[order][reached.searchsorted(share * reached[-1])])
