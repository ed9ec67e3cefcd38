"""Passed, not settled or failed: where a measured figure and its 95% interval lie against a limit."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Decision = Literal["passed", "not settled", "failed"]
Interval = tuple[float, float]

MIN_IMAGES = 10  # resampling fewer says too little about their spread
Z_95 = 1.96

_MAX_GROWTH = 100  # beyond so many times the samples, an estimate of their number means nothing


@dataclass(frozen=True)
class Judgement:
    outcome: Decision
    samples_to_settle: int | None = None  # in all; None if it is settled, or if no estimate can be made


def judge(value: float, interval: Interval, *, at_least: float, samples: int, unseen: float = 0.0) -> Judgement:
    """Passed if the whole interval reaches `at_least`, failed if none of it does, and otherwise not settled.

    The samples that would settle it are those at which the interval would clear the limit if `value` stayed where it
    is. It narrows with their square root, except for the error `unseen` in its lower side, which narrows with their
    number.
    """
    low, high = interval
    if low >= at_least:
        return Judgement("passed")
    if high < at_least:
        return Judgement("failed")
    distance = abs(value - at_least)
    if not distance:
        return Judgement("not settled")
    reach, unseen = (value - low, unseen) if value >= at_least else (high - value, 0.0)
    variance = max(0.0, reach**2 - unseen**2)
    # Solves variance / growth + (unseen / growth)² = distance².
    growth = (variance + math.hypot(variance, 2 * distance * unseen)) / (2 * distance**2)
    return Judgement("not settled", _rounded_up(max(samples + 1, samples * growth)) if growth < _MAX_GROWTH else None)


def unseen_share(images: int) -> float:
    """The share of all images that a fault must strike for so many to escape it in only 5% of draws."""
    return float(1 - 0.05 ** (1 / images))


def share_interval(hits: Any, total: Any) -> tuple[Any, Any]:
    """Wilson's 95% interval, which keeps its width where all or none are hits. Of numbers, or of arrays."""
    centre, reach = hits + Z_95**2 / 2, Z_95 * np.sqrt(hits * (total - hits) / total + Z_95**2 / 4)
    return ((centre - reach) / (total + Z_95**2)).clip(0, 1), ((centre + reach) / (total + Z_95**2)).clip(0, 1)


def _rounded_up(count: float) -> int:
    """To two figures, and at least to tens."""
    step = int(10 ** max(1, math.floor(math.log10(count)) - 1))
    return step * math.ceil(round(count / step, 6))
