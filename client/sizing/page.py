"""The page of latency against rate. Its chart is plain SVG, and needs no script."""

from pathlib import Path

from dalidet.client.report.charts import Axis
from dalidet.client.report.page import write_page
from dalidet.client.sizing.result import TABLE_HEADERS, Capacity, headline, sentences, table_rows, warnings
from dalidet.client.sizing.search import shown

_WIDTH, _HEIGHT = 520, 260  # of the plot, in the units of the template
_FAILURES_SHOWN = 200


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
