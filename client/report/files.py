"""Writes the files of a results folder."""

import bisect
import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dalidet.client.metrics.scoring import coco_annotations
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import Tables
from dalidet.client.report.page import write_report
from dalidet.client.report.wording import replay_statement
from dalidet.client.runs.finished import Run
from dalidet.client.runs.journal import JOURNAL_NAME
from dalidet.client.runs.records import Record
from dalidet.outputs import Outputs
from dalidet.thresholds import THRESHOLDS_NAME, Thresholds, ThresholdsFile

log = logging.getLogger(__name__)

RESULTS = (
    "metrics.json",
    JOURNAL_NAME,
    "detections.json",
    "failures.jsonl",
    "ground_truth.json",
    "report.html",
    THRESHOLDS_NAME,
)
_ROWS_AT_ONCE = 10_000


def write_results(run: Run, summary: Summary, out: Outputs) -> None:
    tables, ids = summary.tables, summary.image_ids
    with out.publishing(RESULTS) as scratch:
        _write_detections(scratch / "detections.json", tables, ids)
        ground_truth = _ground_truth(tables, ids, run.records)
        if summary.metrics.model_labelled:
            ground_truth["info"]["model_labelled"] = True
        write_json(scratch / "ground_truth.json", ground_truth, indent=None)
        lines = (json.dumps(vars(failure), ensure_ascii=False) + "\n" for failure in summary.failures)
        (scratch / "failures.jsonl").write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        if thresholds := _thresholds_in(summary):
            write_json(scratch / THRESHOLDS_NAME, thresholds.model_dump())
        write_report(scratch / "report.html", run, summary, replay_statement(summary.metrics))
        run.save(scratch)
        write_json(scratch / "metrics.json", summary.metrics.as_json())
    for warning in summary.metrics.warnings:
        log.warning("%s", warning)


def write_json(path: Path, value: object, *, indent: int | None = 2) -> None:
    path.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", encoding="utf-8")


def _thresholds_in(summary: Summary) -> ThresholdsFile | None:
    chosen = summary.metrics.thresholds
    if not chosen or not (overall := chosen.overall.for_goal(chosen.goal)):
        return None
    mapping = summary.tables.matching.category_by_class
    shipped = {entry.id: entry.shipped for entry in chosen.per_class if entry.shipped is not None}
    by_class = {number: shipped[category] for number, category in mapping.items() if category in shipped}
    return ThresholdsFile.of(Thresholds(overall.min_score, by_class), summary.metrics.build, str(chosen.goal))


def _write_detections(path: Path, tables: Tables, ids: Sequence[int | str]) -> None:
    found, id_texts = tables.found, [json.dumps(image_id) for image_id in ids]
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for start in range(0, len(found), _ROWS_AT_ONCE):
            some = found[start : start + _ROWS_AT_ONCE]
            columns = (column.tolist() for column in (some.images, some.categories, some.boxes_xywh, some.scores))
            shapes = [""] * len(some)
            if some.shapes is not None:
                fields = tables.task.coco_fields(some.shapes, of_labels=False)
                shapes = ["," + json.dumps(one, separators=(",", ":"))[1:-1] for one in fields]
            rows = (
                f'{{"image_id":{id_texts[image]},"category_id":{category},"bbox":[{x},{y},{w},{h}],'
                f'"score":{score}{more}}}'
                for image, category, (x, y, w, h), score, more in zip(*columns, shapes, strict=True)
            )
            file.write((",\n" if start else "") + ",\n".join(rows))
        file.write("]\n")


def _ground_truth(tables: Tables, ids: Sequence[int | str], records: Sequence[Record]) -> dict[str, Any]:
    """In COCO's format, with LVIS's additions for federated labels."""
    sides = () if tables.truth.shapes is None else ("height", "width")  # pycocotools needs them for masks
    document: dict[str, Any] = {
        "info": {"description": "The labels that dalidet replay scored"},
        "images": [
            {"id": image_id, "file_name": record.notes.get("file_name", record.key)}
            | {side: record.notes.get(side, 1) for side in sides}
            for image_id, record in zip(ids, records, strict=True)
        ],
        "categories": [{"id": number, "name": name} for number, name in tables.categories.items() if number >= 0],
        "annotations": [
            one | {"image_id": ids[one["image_id"]]}
            for one in coco_annotations(tables.truth, tables.task)
            if one["category_id"] >= 0
        ],
    }
    if tables.federation:
        _add_federation(document, tables)
    return document


def _add_federation(document: dict[str, Any], tables: Tables) -> None:
    """LVIS's own code needs a frequency for each category: rare, common or frequent, here by the scored images."""
    for image, lists in zip(document["images"], tables.federated_lists(), strict=True):
        image |= lists
    pairs = set(zip(tables.truth.categories.tolist(), tables.truth.images.tolist(), strict=True))
    images = Counter(category for category, _ in pairs)
    for category in document["categories"]:
        category["frequency"] = "rcf"[bisect.bisect_left((10, 100), images[category["id"]])]
