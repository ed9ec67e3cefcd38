"""Where each tracked box is expected next: a Kalman filter of steady motion, in seconds and not in frames.

A box is its centre and size. All noise is in units of the box's own size, so its four values share one covariance.
benchmarks/tracking.py measures a change to the constants.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes

States = NDArray[np.float64]  # (n, 11), with these columns:
_X, _Y, _WIDTH, _HEIGHT, _SPEED_X, _SPEED_Y, _WIDENING, _HEIGHTENING, _VARIANCE, _COVARIANCE, _SPEED_VARIANCE = range(
    11
)
_BOX, _SIZE = slice(_X, _SPEED_X), slice(_WIDTH, _SPEED_X)

_BOX_NOISE = 0.1**2  # the variance of a detection
_FIRST_SPEED_NOISE = 10.0**2  # in sizes a second, of an object that has been seen once
# What the variance of the speed gains in a second. A fast object's gains more: in perspective, a car speeds up.
_DRIFT, _DRIFT_BY_SQUARED_SPEED = 0.1, 0.5
_GROWTH_S = 0.2  # for how long a box goes on growing or shrinking, as it does while it passes behind something

_TO_CENTRE = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])
_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
_UNCHANGED = np.eye(11)


def started(boxes_xyxy: Boxes) -> States:
    states = np.zeros((len(boxes_xyxy), 11))
    states[:, _BOX] = boxes_xyxy @ _TO_CENTRE
    states[:, _VARIANCE], states[:, _SPEED_VARIANCE] = _BOX_NOISE, _FIRST_SPEED_NOISE
    return states


def predicted(states: States, seconds: float) -> States:
    """That many seconds later."""
    step, fading = _UNCHANGED.copy(), math.exp(-seconds / _GROWTH_S)  # a row's value is added to a column's
    step[_SPEED_X, _X] = step[_SPEED_Y, _Y] = step[_SPEED_VARIANCE, _COVARIANCE] = seconds
    step[_WIDENING, _WIDTH] = step[_HEIGHTENING, _HEIGHT] = _GROWTH_S * (1 - fading)
    step[_WIDENING, _WIDENING] = step[_HEIGHTENING, _HEIGHTENING] = fading
    step[_COVARIANCE, _VARIANCE], step[_SPEED_VARIANCE, _VARIANCE] = 2 * seconds, seconds**2
    later = states @ step
    area = np.maximum(states[:, _WIDTH] * states[:, _HEIGHT], 1)
    drift = _DRIFT + _DRIFT_BY_SQUARED_SPEED * (states[:, _SPEED_X] ** 2 + states[:, _SPEED_Y] ** 2) / area
    later[:, _VARIANCE:] += drift[:, None] * np.array([seconds**3 / 3, seconds**2 / 2, seconds])
    later[:, _SIZE] = np.maximum(later[:, _SIZE], states[:, _SIZE] / 2)  # a shrinking box must not turn inside out
    return later


def corrected(states: States, boxes_xyxy: Boxes) -> States:
    """After each has been seen at its row of `boxes_xyxy`."""
    error = boxes_xyxy @ _TO_CENTRE - states[:, _BOX]
    spread = states[:, _VARIANCE:_SPEED_VARIANCE]
    gains = spread / (spread[:, :1] + _BOX_NOISE)
    gain, speed_gain = gains[:, :1], gains[:, 1:]
    changes = np.concatenate([gain * error, speed_gain * error, -gain * spread, -speed_gain * spread[:, 1:]], 1)
    return np.asarray(states + changes)


def corners(states: States) -> Boxes:
    return np.asarray(states[:, _BOX] @ _TO_CORNERS)


def nearness(states: States, boxes_xyxy: Boxes, farthest: NDArray[Any]) -> NDArray[Any]:
    """An (n, m) table that is above 0 where a box of a like size is within reach, and 1 where it is as expected.

    The reach is three standard deviations, which is wide while the speed is unknown, and at most `farthest` sizes.
    """
    expected, seen = states[:, None, _BOX], (boxes_xyxy @ _TO_CENTRE)[None]
    size, seen_size = np.maximum(expected[..., _SIZE], 1e-6), np.maximum(seen[..., _SIZE], 1e-6)
    distance = np.hypot(seen[..., _X] - expected[..., _X], seen[..., _Y] - expected[..., _Y])
    reach = np.minimum(3 * np.sqrt(states[:, _VARIANCE] + _BOX_NOISE), farthest)[:, None] * np.sqrt(size.prod(axis=2))
    doublings = np.log2(seen_size.max(axis=2) / size.max(axis=2))  # the longer side changes least in a turn
    return np.asarray(1 - np.hypot(distance / reach, doublings))
