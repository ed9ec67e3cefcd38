"""Checks masks, keypoints and oriented boxes, on the detections whose class, score and place both sides agree on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes, match_boxes
from dalidet.builds.card import Card
from dalidet.client.metrics.tables import Floats
from dalidet.client.metrics.verdicts.twins import Pair, best_of, shape_errors
from dalidet.client.verification.detection_stages import BOX_TOLERANCE, SCORE_TOLERANCE
from dalidet.client.verification.pixel_stages import Finding
from dalidet.data.shards.shapes import called
from dalidet.detections import Detections
from dalidet.tasks.boxes import Shapes
from dalidet.tasks.keypoints import Keypoints, mirror_of
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes
from dalidet.tasks.run_lengths import Patch

Repair = Callable[[Pair], Shapes]  # the served shapes without one suspected fault. The pair's rows correspond
Suspicions = Iterator[tuple[str, Repair]]

_APART = {"fp32": 0.05, "fp16": 0.1}  # an error of one shape; `equality.LIMITS` has those of sound builds
_MANY, _AT_LEAST = 0.2, 3  # of the shapes
_EXPLAINS = 0.5  # a repair that leaves less than this share of the error names the fault
_DIAGNOSED = 20  # images
_ALIGNED_SIDE = 1000  # pixels


def check_shapes(pairs: Sequence[Pair], card: Card) -> Finding | None:
    matched = [one for pair in pairs if (one := _matched(pair, card)).served]
    errors = _errors(matched, lambda pair: pair.served.shapes)
    apart = int((errors > _APART[card.precision]).sum())
    if apart < max(_AT_LEAST, _MANY * len(errors)):
        return None
    cause = _likely_cause(matched[:_DIAGNOSED], card)
    message = f"the {called([card.task])} are not the reference's"
    evidence = f"the scores and classes agree, but {apart} of the {len(errors)} best shapes do not"
    return Finding(card.task, f"{message}: {cause}" if cause else message, evidence)


def suspicions_of(card: Card) -> Suspicions:
    """The usual faults of the build's task whose repair needs no look at the right answer."""
    own = {"masks": _of_masks, "keypoints": _of_keypoints, "oriented": _of_oriented}.get(card.task)
    return own(card) if own else iter(())


def _likely_cause(matched: Sequence[Pair], card: Card) -> str | None:
    """The fault whose repair helps most, if it removes much of the error."""
    repairs = dict(suspicions_of(card)) | _FITTED.get(card.task, {})
    left = {cause: _errors(matched, repair).mean() for cause, repair in repairs.items()}
    best = min(left, key=left.__getitem__, default=None)
    return best if best and left[best] < _EXPLAINS * _errors(matched, lambda pair: pair.served.shapes).mean() else None


def _errors(matched: Sequence[Pair], repair: Repair) -> Floats:
    each = (shape_errors(replace(pair.served, shapes=repair(pair)), pair.expected, pair.size_hw) for pair in matched)
    return np.concatenate([np.zeros(0), *each])


def _matched(pair: Pair, card: Card) -> Pair:
    """By the boxes' centres, since a wrong angle changes the upright box around an oriented one."""
    best, served = best_of(pair.expected), pair.served
    is_alike = np.abs(best.scores[:, None] - served.scores) <= SCORE_TOLERANCE[card.precision]
    is_alike &= best.class_ids[:, None] == served.class_ids
    least = -BOX_TOLERANCE[card.precision] * max(pair.size_hw)
    partners = match_boxes(
        best.boxes_xyxy, served.boxes_xyxy, allowed=is_alike, measure=_nearness, least=least
    ).partners()
    return Pair(served[partners[partners >= 0]], best[partners >= 0], pair.size_hw)


def _nearness(first: Boxes, second: Boxes) -> Boxes:
    apart = first[:, None] - second
    return np.asarray(-np.abs(apart[..., :2] + apart[..., 2:]).max(axis=2) / 2)


def _of_masks(card: Card) -> Suspicions:
    yield "they are not cropped to their boxes", _cropped


def _patches(found: Detections) -> Iterator[Patch]:
    assert isinstance(found.shapes, Masks)
    return found.shapes.patches()


def _cropped(pair: Pair) -> Masks:
    def cropped(patch: Patch, box: Boxes) -> Patch:
        x1, y1, x2, y2 = (np.ceil(box).astype(int) - [patch.left, patch.top] * 2).clip(0).tolist()
        return Patch(patch.left + x1, patch.top + y1, patch.pixels[y1:y2, x1:x2])

    return Masks.from_patches(map(cropped, _patches(pair.served), pair.served.boxes_xyxy), pair.size_hw)


def _aligned(pair: Pair) -> Masks:
    """Each mask where it covers most of the reference's."""
    masks, step = pair.served.shapes, math.ceil(max(pair.size_hw) / _ALIGNED_SIDE)
    assert isinstance(masks, Masks)
    shifts = (_best_shift(*both, step) for both in zip(masks.patches(), _patches(pair.expected), strict=True))
    moved = Masks.concatenate([masks[[row]].moved((1, 1), shift, pair.size_hw) for row, shift in enumerate(shifts)])
    return _cropped(pair._replace(served=replace(pair.served, shapes=moved)))


def _best_shift(one: Patch, other: Patch, step: int) -> tuple[int, int]:
    """The peak of the cross-correlation of every `step`th pixel."""
    first, second = one.pixels[::step, ::step], other.pixels[::step, ::step]
    if not first.size or not second.size:
        return 0, 0
    size = np.add(first.shape, second.shape).tolist()
    shared = np.fft.irfft2(np.fft.rfft2(first[::-1, ::-1], size) * np.fft.rfft2(second, size), size)
    down, across = (step * (np.array(divmod(shared.argmax(), size[1])) + 1 - first.shape)).tolist()
    return other.left - one.left + across, other.top - one.top + down


def _of_keypoints(card: Card) -> Suspicions:
    assert card.skeleton
    mirrored = mirror_of(card.skeleton)
    yield "left and right are swapped", lambda pair: Keypoints(_points(pair.served)[:, mirrored])
    yield "x and y are swapped", lambda pair: Keypoints(_points(pair.served)[..., [1, 0, 2]])


def _points(found: Detections) -> NDArray[np.float32]:
    assert found.keypoints is not None
    return found.keypoints


def _reordered(pair: Pair) -> Keypoints:
    served, expected = _points(pair.served), _points(pair.expected)
    return Keypoints(served[:, np.abs(served[:, :, None] - expected[:, None]).sum(axis=(0, 3)).argmin(axis=0)])


def _mapped(pair: Pair) -> Keypoints:
    """With the reference's mean and spread along each axis."""
    served, expected = _points(pair.served).copy(), _points(pair.expected)
    places, wanted = served[..., :2], expected[..., :2]
    scale = wanted.std(axis=(0, 1)) / np.maximum(places.std(axis=(0, 1)), 1e-9)
    places[:] = (places - places.mean(axis=(0, 1))) * scale + wanted.mean(axis=(0, 1))
    return Keypoints(served)


def _of_oriented(card: Card) -> Suspicions:
    def turned(change: Callable[[NDArray[Any]], NDArray[Any]]) -> Repair:
        def repair(pair: Pair) -> OrientedBoxes:
            boxes = pair.served.oriented_boxes
            assert boxes is not None
            return OrientedBoxes(np.column_stack([boxes[:, :4], change(boxes[:, 4])]))

        return repair

    yield "the angle has the wrong sign", turned(np.negative)
    yield "the angle is in degrees, not radians", turned(np.radians)
    yield "the angle was in radians already, and has been converted again", turned(np.degrees)
    yield "width and height are swapped", turned(lambda angles: angles + np.pi / 2)


_FITTED: dict[str, dict[str, Repair]] = {
    "masks": {"they are shifted; check how the padding is taken off": _aligned},
    "keypoints": {
        "the points come in another order": _reordered,
        "the points are scaled or shifted, as if they were not mapped back from the canvas": _mapped,
    },
}
