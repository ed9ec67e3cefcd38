"""Fills in the pages. Jinja escapes every value and the script sets only text, so keys and class names stay text."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dalidet.client.metrics.operating import MIN_OBJECTS
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.verdicts.verdict import Verdict
from dalidet.client.report import wording
from dalidet.client.report.explanation import counts_of, galleries_of
from dalidet.client.report.figures import LEVELS, Gallery, pack
from dalidet.client.report.statement import Statement
from dalidet.client.runs.finished import Run

_SCRIPTS = ("gallery.js", "classes.js", "slider.js")
_MAX_FAILURES = 200
_BINS = 40


def write_page(path: Path, template: str, galleries: Mapping[str, Gallery], **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dalidet.client.report", "web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        one.__name__: one for one in (wording.points, wording.percent, wording.signed, wording.span)
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = "".join((files("dalidet.client.report") / "web" / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    page = environment.get_template(template).render(
        galleries=galleries,
        packed=pack(galleries),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def write_report(
    path: Path,
    run: Run,
    summary: Summary,
    statement: Statement,
    verdict: Verdict | None = None,
    differences: Mapping[str, Gallery] = {},
) -> None:
    """Writes the page of a replay or, given its `verdict` and `differences`, of a verification."""
    metrics = summary.metrics
    counts = counts_of(summary) if metrics.thresholds else None
    galleries = {**differences, **galleries_of(summary, run.pictures)}
    write_page(
        path,
        "run.html",
        {name: replace(gallery, skeleton=run.card.skeleton) for name, gallery in galleries.items()},
        command="verify" if verdict else "replay",
        result=verdict or metrics,
        statement=statement,
        metrics=metrics.as_json(),
        ap_title=summary.tables.measure.title,
        level=round(100 * summary.min_score),
        counts=counts,
        by_threshold=counts and _by_threshold(counts),
        threshold_lines=wording.threshold_lines(metrics.thresholds) if metrics.thresholds else [],
        best_by_class={one.id: one.best_f1 for one in metrics.thresholds.per_class} if metrics.thresholds else {},
        kind_names=wording.KIND_NAMES,
        min_objects=MIN_OBJECTS,
        curves=summary.scores.precision_by_recall,
        histogram=_histogram(np.asarray(run.traffic.latencies_ms)),
        failures=summary.failures[:_MAX_FAILURES],
    )


def _by_threshold(counts: dict[str, Any]) -> dict[str, list[float]]:
    """Precision ends where no box is left."""
    right, false = (
        np.array([sum(counts[name][level:]) for level in range(len(LEVELS))]) for name in ("right", "false")
    )
    kept = right + false
    return {
        "precision": (right[kept > 0] / kept[kept > 0]).tolist(),
        "recall": (right / counts["objects"]).tolist(),
        "F1": (2 * right / (kept + counts["objects"])).tolist(),
    }


def _histogram(latencies_ms: Any) -> dict[str, Any] | None:
    """Bar heights from 0 to 1. The last bar also holds everything beyond `end_ms`."""
    if not latencies_ms.size:
        return None
    end_ms = float(f"{1.25 * np.percentile(latencies_ms, 99):.2g}")
    counts, _ = np.histogram(latencies_ms.clip(max=end_ms), _BINS, (0, end_ms))
    return {"heights": (counts / counts.max()).round(3).tolist(), "end_ms": end_ms, "tallest": int(counts.max())}
