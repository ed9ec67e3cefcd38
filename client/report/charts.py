"""The axes and values of the charts, which are plain SVG and need no script."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 300, 140  # of a small plot, in the units of its template

_MOST_STEPS = 6
_BARS_A_STEP = 5


@dataclass(frozen=True)
class Axis:
    """From 0 to its last tick."""

    ticks: list[float]
    length: float

    @classmethod
    def holding(cls, value: float, length: float) -> Self:
        power = 10 ** math.floor(math.log10(value / _MOST_STEPS))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * _MOST_STEPS >= value)
        return cls([round(step * index, 12) for index in range(math.ceil(value / step) + 1)], length)

    def is_beyond(self, value: float | None) -> bool:
        return value is None or value > self.ticks[-1]

    def place(self, value: float | None) -> float:
        """A value beyond the axis lies at its end."""
        return self.length if value is None else round(self.length * min(1, value / self.ticks[-1]), 1)


@dataclass(frozen=True)
class Histogram:
    """The last bar also holds every value beyond the axis."""

    x: Axis
    y: Axis
    edges: list[float]
    counts: list[int]

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        x = Axis.holding(1.1 * float(np.percentile(np.asarray(values), 99)) or 1, WIDTH)
        end, bars = x.ticks[-1], _BARS_A_STEP * (len(x.ticks) - 1)
        counts, edges = np.histogram(np.asarray(values, float).clip(max=end), bars, (0, end))
        y = Axis.holding(max(int(counts.max()), _MOST_STEPS - 2), HEIGHT)  # so that no tick is a fraction
        return cls(x, y, edges.tolist(), counts.tolist())
