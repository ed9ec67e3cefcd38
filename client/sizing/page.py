"""The page of latency against rate. Its chart is plain SVG, and needs no script."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dalidet.client.report.page import write_page
from dalidet.client.sizing.result import TABLE_HEADERS, Capacity, headline, sentences, table_rows, warnings
from dalidet.client.sizing.search import shown

_WIDTH, _HEIGHT = 520, 260  # of the plot, in the units of the template
_MOST_STEPS = 6
_FAILURES_SHOWN = 200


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


def write_capacity_page(path: Path, result: Capacity) -> None:
    # A rate that is far too high must not flatten the rest of the curve.
    most_ms = 2.5 * max(result.p99_ms, result.curve[0].p50_ms or 0)
    highest_ms = max(1.2 * result.p99_ms, *(min(point.p99_ms or most_ms, most_ms) for point in result.curve))
    write_page(
        path,
        "capacity.html",
        {},
        result=result,
        headline=headline(result),
        lines=sentences(result),
        warnings=warnings(result),
        headers=TABLE_HEADERS,
        rows=table_rows(result),
        failures=result.failures[:_FAILURES_SHOWN],
        x=Axis.holding(result.saturation_images_per_s, _WIDTH),
        y=Axis.holding(highest_ms, _HEIGHT),
        shown=shown,
    )
