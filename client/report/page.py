"""Fills in the page. Jinja escapes every value, so keys and class names stay text."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.verdict import Verdict
from dalidet.client.report.wording import gate_lines, points, verdict_lines
from dalidet.client.runs.run import Run

_MAX_FAILURES = 200
_BINS = 40


def write_report(path: Path, run: Run, summary: Summary, verdict: Verdict | None = None) -> None:
    """Writes the page of a replay or, given its `verdict`, of a verification."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dalidet.client.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"points": points, "base64": lambda data: base64.b64encode(data).decode()}
    page = environment.get_template("page.html").render(
        command="verify" if verdict else "replay",
        result=verdict or summary.metrics,
        outcome=verdict.outcome if verdict else "passed" if summary.metrics.passed else "failed",
        lines=verdict_lines(verdict) if verdict else gate_lines(summary.metrics),
        metrics=summary.metrics.as_json(),
        curves=summary.scores.precision_by_recall,
        histogram=_histogram(np.asarray(run.traffic.latencies_ms)),
        pictures=[(one, run.pictures[one.record.place]) for one in summary.worst if one.record.place in run.pictures],
        failures=summary.failures[:_MAX_FAILURES],
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _histogram(latencies_ms: Any) -> dict[str, Any] | None:
    """Bar heights from 0 to 1. The last bar also holds everything beyond `end_ms`."""
    if not latencies_ms.size:
        return None
    end_ms = float(f"{1.25 * np.percentile(latencies_ms, 99):.2g}")
    counts, _ = np.histogram(latencies_ms.clip(max=end_ms), _BINS, (0, end_ms))
    return {"heights": (counts / counts.max()).round(3).tolist(), "end_ms": end_ms, "tallest": int(counts.max())}
