"""Where each tracked box is expected next: a Kalman filter of steady motion, in seconds and not in frames.

A box is its centre and size. All noise is in units of the box's own size, so its four values share one covariance.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import Boxes

States = NDArray[np.float64]  # (n, 11), with these columns:
_BOX, _SIZE, _SPEED = slice(0, 4), slice(2, 4), slice(4, 8)
_VARIANCE, _COVARIANCE, _SPEED_VARIANCE = 8, 9, 10

_BOX_NOISE = 0.05**2  # of a detection
_FIRST_SPEED_NOISE = 5.0**2  # in sizes a second, of an object that has been seen once
_DRIFT = 0.3  # what the variance of the speed gains in a second

_TO_CENTRE = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])
_TO_CORNERS = np.linalg.inv(_TO_CENTRE)


def started(boxes_xyxy: Boxes) -> States:
    states = np.zeros((len(boxes_xyxy), 11))
    states[:, _BOX] = boxes_xyxy @ _TO_CENTRE
    states[:, _VARIANCE], states[:, _SPEED_VARIANCE] = _BOX_NOISE, _FIRST_SPEED_NOISE
    return states


def predicted(states: States, seconds: float) -> States:
    """That many seconds later."""
    step = np.eye(11)
    step[_SPEED, _BOX] = seconds * np.eye(4)
    step[_COVARIANCE, _VARIANCE] = 2 * seconds
    step[_SPEED_VARIANCE, _VARIANCE : _COVARIANCE + 1] = seconds**2, seconds
    later = states @ step
    later[:, _VARIANCE:] += _DRIFT * seconds**3 / 3, _DRIFT * seconds**2 / 2, _DRIFT * seconds
    later[:, _SIZE] = np.maximum(later[:, _SIZE], states[:, _SIZE] / 2)  # a shrinking box must not turn inside out
    return later


def corrected(states: States, boxes_xyxy: Boxes) -> States:
    """After each has been seen at its row of `boxes_xyxy`."""
    error = boxes_xyxy @ _TO_CENTRE - states[:, _BOX]
    spread = states[:, _VARIANCE : _COVARIANCE + 1]
    gains = spread / (spread[:, :1] + _BOX_NOISE)
    gain, speed_gain = gains[:, :1], gains[:, 1:]
    changes = np.concatenate([gain * error, speed_gain * error, -gain * spread, -speed_gain * spread[:, 1:]], 1)
    return np.asarray(states + changes)


def corners(states: States) -> Boxes:
    return np.asarray(states[:, _BOX] @ _TO_CORNERS)


def nearness(states: States, boxes_xyxy: Boxes) -> NDArray[Any]:
    """An (n, m) table that is above 0 where a box of a like size is within reach, and 1 where it is as expected.

    The reach is three standard deviations. It is wide for an object whose speed is not yet known.
    """
    expected, seen = states[:, None, _BOX], (boxes_xyxy @ _TO_CENTRE)[None]
    size, seen_size = np.maximum(expected[..., 2:], 1e-6), np.maximum(seen[..., 2:], 1e-6)
    distance = np.linalg.norm(seen[..., :2] - expected[..., :2], axis=2) / np.sqrt(size.prod(axis=2))
    reach = np.minimum(3 * np.sqrt(states[:, _VARIANCE, None] + _BOX_NOISE), 4)
    resizing = np.abs(np.log2(seen_size / size)).max(axis=2)
    return np.asarray(1 - np.hypot(distance / reach, resizing))
