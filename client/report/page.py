"""Fills in the pages. Jinja escapes every value and the script sets only text, so keys and class names stay text."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dalidet.client.metrics.operating import MIN_OBJECTS
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import Floats
from dalidet.client.metrics.verdicts.verdict import Verdict
from dalidet.client.report import wording
from dalidet.client.report.charts import HEIGHT, WIDTH, Axis, Histogram
from dalidet.client.report.counts import counts_of, levels_of, shipped_threshold
from dalidet.client.report.explanation import galleries_of
from dalidet.client.report.figures import LEVELS, Gallery, pack
from dalidet.client.report.statement import Statement
from dalidet.client.runs.finished import Run

_SCRIPTS = ("elements", "marks", "tags", "picture", "viewer", "gallery", "crops", "classes", "slider")  # in this order
_MAX_FAILURES = 200


def write_page(
    path: Path, template: str, galleries: Mapping[str, Gallery], levels: Floats = LEVELS, /, **values: Any
) -> None:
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
    environment.filters |= {"at": _at, "threshold": _threshold}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    web = files("dalidet.client.report") / "web"
    script = "".join((web / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    page = environment.get_template(template).render(
        galleries=galleries,
        packed=pack(galleries, levels) | {"kindNames": wording.KIND_NAMES},
        levels=levels.tolist(),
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
    levels, latencies_ms = levels_of(summary), run.traffic.latencies_ms
    level = levels.tolist().index(shipped_threshold(summary))
    by_threshold = _by_threshold(counts, len(levels)) if counts else {}
    galleries = {**differences, **galleries_of(summary, run.pictures)}
    write_page(
        path,
        "run.html",
        {name: replace(gallery, skeleton=run.card.skeleton) for name, gallery in galleries.items()},
        levels,
        command="verify" if verdict else "replay",
        result=verdict or metrics,
        statement=statement,
        metrics=metrics.as_json(),
        ap_title=summary.tables.measure.title,
        level=level,
        counts=counts,
        by_threshold=by_threshold,
        rates=counts and _rates(counts, by_threshold, level),
        confusions=counts and _confusions(counts, level),
        threshold_lines=wording.threshold_lines(metrics.thresholds) if metrics.thresholds else [],
        best_by_class={one.id: one.best_f1 for one in metrics.thresholds.per_class} if metrics.thresholds else {},
        kind_names=wording.KIND_NAMES,
        min_objects=MIN_OBJECTS,
        curves=summary.scores.precision_by_recall,
        recalls=LEVELS.tolist(),
        unit_x=Axis.holding(1, WIDTH),
        unit_y=Axis.holding(1, HEIGHT),
        histogram=Histogram.of(latencies_ms) if len(latencies_ms) else None,
        failures=summary.failures[:_MAX_FAILURES],
    )


def _at(totals: Sequence[int], level: int) -> int:
    return totals[level] if level < len(totals) else 0


def _threshold(value: float) -> str:
    """With all its digits, and at least two."""
    return f"{value:.2f}" if round(value, 2) == value else str(value)


def _rates(counts: dict[str, Any], by_threshold: Mapping[str, list[float]], level: int) -> dict[str, str]:
    shares = {
        name: wording.percent(curve[level] if level < len(curve) else None) for name, curve in by_threshold.items()
    }
    return shares | {"false boxes an image": f"{_at(counts['false'], level) / counts['images']:.2f}"}


def _confusions(counts: dict[str, Any], level: int) -> list[tuple[str, str, int]]:
    every = [(labelled, detected, _at(totals, level)) for labelled, detected, totals in counts["confusions"]]
    return sorted((one for one in every if one[2]), key=lambda one: -one[2])[: counts["confusionsShown"]]


def _by_threshold(counts: dict[str, Any], levels: int) -> dict[str, list[float]]:
    """Precision ends where no box is left."""
    right, false = (np.array([_at(counts[name], level) for level in range(levels)]) for name in ("right", "false"))
    kept = right + false
    return {
        "precision": (right[kept > 0] / kept[kept > 0]).tolist(),
        "recall": (right / counts["objects"]).tolist(),
        "F1": (2 * right / (kept + counts["objects"])).tolist(),
    }
