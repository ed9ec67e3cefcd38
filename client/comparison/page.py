"""The page of a comparison."""

from collections.abc import Mapping
from pathlib import Path

from dalidet.client.comparison.result import Result
from dalidet.client.comparison.trade import Trade
from dalidet.client.comparison.wording import TABLE_HEADERS, TRADE_HEADERS, statement_of, table_rows, trade_rows
from dalidet.client.report.charts import WIDTH, Axis
from dalidet.client.report.figures import Gallery
from dalidet.client.report.page import write_page

_HEIGHT = 180  # of the plot, in the units of its template
_LEAST_COUNT = 4  # that an axis reaches, so that no tick is a fraction


def write_comparison_page(path: Path, result: Result, galleries: Mapping[str, Gallery]) -> None:
    write_page(
        path,
        "compare.html",
        galleries,
        result=result,
        statement=statement_of(result),
        headers=TABLE_HEADERS,
        rows=table_rows(result),
        trade_headers=TRADE_HEADERS,
        trade_rows=trade_rows(result),
        axes=result.trade and _axes(result.trade),
    )


def _axes(trade: Trade) -> tuple[Axis, Axis]:
    """Of false boxes, and of objects found."""
    points = [*trade.base_curve, *trade.new_curve]
    false_boxes, found = max(one.false_boxes for one in points), max(one.found for one in points)
    return Axis.holding(max(false_boxes, _LEAST_COUNT), WIDTH), Axis.holding(max(found, _LEAST_COUNT), _HEIGHT)
