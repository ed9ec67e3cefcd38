"""ProbIoU (Murrugarra-Llerena and others, 2021), by which rotated NMS goes. It takes each box for a Gaussian.

The functions use only arithmetic, so that arrays, tensors and ONNX symbols can all pass through them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any


def gaussian_of(x: Any, y: Any, width: Any, height: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    """The centre, the variances of x and y, their covariance, and the root of the covariance matrix's determinant."""
    along, across = width * width / 12, height * height / 12
    of_x, of_y = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
    return x, y, of_x, of_y, (along - across) * cos * sin, width * height / 12


def distance_between(first: Sequence[Any], second: Sequence[Any], log: Callable[[Any], Any]) -> Any:
    """Bhattacharyya's, of two results of `gaussian_of`. ProbIoU is `1 - sqrt(1 - exp(-distance))`."""
    x, y = first[0] - second[0], first[1] - second[1]
    of_x, of_y, both = (first[index] + second[index] for index in (2, 3, 4))
    determinant = of_x * of_y - both * both
    apart = (of_y * x * x + of_x * y * y - 2 * both * x * y) / determinant
    return apart / 4 + log(determinant / (4 * first[5] * second[5])) / 2


def distance_at(prob_iou: float) -> float:
    return -math.log(max(1 - (1 - prob_iou) ** 2, 1e-7))
