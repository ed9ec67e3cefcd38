"""A run, scored: what `metrics.json` and the report say."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from dalidet import __version__
from dalidet.builds.card import Card, TaskName
from dalidet.client.metrics import caveats
from dalidet.client.metrics.measures import BOXES, MEASURES
from dalidet.client.metrics.mistakes import ErrorAnalysis, Mistakes, analyse_errors, explain
from dalidet.client.metrics.operating import Goal, Operating, choose_thresholds
from dalidet.client.metrics.probiou import ap_by_probiou
from dalidet.client.metrics.scoring import Accuracy, ClassScore, FullAccuracy, Scores, TaskAccuracy, score, score_at
from dalidet.client.metrics.tables import COCO_DETECTIONS, Rules, Tables, tabulate
from dalidet.client.metrics.verdicts.gates import Gate, Gates
from dalidet.client.runs.finished import Conditions, Run
from dalidet.client.runs.records import Record, Traffic
from dalidet.data.datasets.dataset import image_ids
from dalidet.thresholds import CONFIDENT

RESULTS_VERSION = 1


@dataclass(frozen=True)
class Failure:
    shard: str
    key: str
    error: str


@dataclass(frozen=True)
class Latency:
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class Speed:
    images_per_s: float
    latency_ms: Latency
    answered: int
    retries: int
    failed_repeats: int
    seconds: float


@dataclass(frozen=True)
class Data:
    shards: list[str]
    fingerprint: str  # of every sample's key and content, in order


@dataclass(frozen=True)
class Metrics:
    """`metrics.json`, where the fields of `accuracy`, `speed` and `conditions` stand at the top level."""

    passed: bool
    accuracy: Accuracy  # of the boxes
    samples: int
    failed: int
    speed: Speed
    gates: list[Gate]
    warnings: list[str]
    conditions: Conditions
    per_class: list[ClassScore]
    data: Data
    build: Card
    client: str = __version__
    rules: Rules = "coco"
    model_labelled: bool = False  # some of the labels, or all
    at_max_detections: FullAccuracy | None = None  # where the build gives more than 100
    thresholds: Operating | None = None  # these two where the labels hold objects
    mistakes: Mistakes | None = None
    scored_by: TaskName = "boxes"  # whose overlap `per_class`, `thresholds` and `mistakes` go by
    task_accuracy: TaskAccuracy | None = None  # unless that is the boxes'
    labelled_tasks: list[TaskName] = dataclasses.field(default_factory=list)  # that the shards have shapes for
    ended: str | None = None  # in UTC, as ISO 8601

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"conditions": self.conditions.as_json()}
        document: dict[str, Any] = {"version": RESULTS_VERSION}
        for name, value in fields.items():
            document |= value if name in _INLINED else {name: value}
            if name == "accuracy" and self.build.task != BOXES.task:
                document[MEASURES[self.build.task].key] = self.task_accuracy and self.task_accuracy.ap
        return document | {"build": self.build.model_dump(mode="json")}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(document | dict.fromkeys(_INLINED, document))


_INLINED = ("accuracy", "speed", "conditions")


@dataclass(frozen=True)
class Summary:
    tables: Tables
    scores: Scores  # by the tables' measure
    image_ids: Sequence[int | str]
    failures: list[Failure]
    metrics: Metrics
    records: Sequence[Record]  # one for each image of `tables`
    analysis: ErrorAnalysis

    @property
    def min_score(self) -> float:
        return working_threshold(self.metrics.thresholds)


def working_threshold(thresholds: Operating | None) -> float:
    """At which mistakes are counted: that of the best F1."""
    return best.min_score if thresholds and (best := thresholds.overall.best_f1) else CONFIDENT


def summarise(run: Run, gates: Gates | None = None, goal: Goal | None = None) -> Summary:
    scored = run.labelled(run.records) or run.records  # with no labels at all, the report still shows pictures
    tables = tabulate(scored, run.card.class_names, run.categories)
    scores, speed, boxes = score(tables), _speed(run.traffic), tables.by_boxes()
    box_scores = scores if tables.measure is BOXES else score(boxes)
    ids, id_warnings = _image_ids(scored)
    failures = [Failure(run.shards[one.place[0]], one.key, one.error.message) for one in run.records if one.error]
    changed = _version_warnings(run.traffic, run.card)
    most = run.card.max_detections
    full = score_at(boxes, most, box_scores.accuracy) if most > COCO_DETECTIONS and len(tables.truth) else None
    analysis = analyse_errors(tables)
    thresholds = choose_thresholds(tables, analysis, goal or Goal()) if tables.objects.any() else None
    warnings = [
        *caveats.shape_warnings(tables, scored),
        *caveats.class_warnings(tables, box_scores if scores.per_class else scores, run.naming),
        *caveats.twin_warnings(tables),
        *caveats.repeat_warnings(tables, scored),
        *caveats.limit_warnings(tables, box_scores.accuracy, full, most),
        *caveats.full_warnings(run.records, run.card, working_threshold(thresholds)),
        *(caveats.target_warnings(thresholds) if thresholds else []),
        *id_warnings,
        *changed,
    ]
    is_own_ap = tables.measure.task == run.card.task and not changed
    judged = (gates or Gates()).judge(scores.accuracy.ap if is_own_ap else None, speed.latency_ms.p99)
    identities = json.dumps([(record.key, record.checksum) for record in run.records])
    metrics = Metrics(
        passed=not failures and not speed.failed_repeats and all(gate.passed for gate in judged),
        accuracy=box_scores.accuracy,
        samples=len(run.records),
        failed=len(failures),
        speed=speed,
        gates=judged,
        warnings=[] if run.conditions.ensemble == "sample" else warnings,
        conditions=run.conditions,
        per_class=scores.per_class,
        data=Data(list(run.shards), hashlib.sha256(identities.encode()).hexdigest()),
        build=run.card,
        rules=tables.rules,
        model_labelled=any(record.notes.get("model_labelled") for record in scored),
        at_max_detections=full,
        thresholds=thresholds,
        mistakes=explain(tables, analysis, working_threshold(thresholds), scored) if thresholds else None,
        scored_by=tables.measure.task,
        task_accuracy=None if tables.measure is BOXES else _task_accuracy(tables, scores.accuracy),
        labelled_tasks=sorted({task for record in scored for task in record.notes.get("tasks", ())}),
        ended=datetime.fromtimestamp(run.ended, UTC).isoformat(timespec="seconds") if run.ended else None,
    )
    return Summary(tables, scores, ids, failures, metrics, scored, analysis)


def _task_accuracy(tables: Tables, accuracy: Accuracy) -> TaskAccuracy:
    figures = TaskAccuracy(*dataclasses.astuple(accuracy))
    return dataclasses.replace(figures, ap_probiou=ap_by_probiou(tables)) if tables.task.task == "oriented" else figures


def _speed(traffic: Traffic) -> Speed:
    latencies = np.asarray(traffic.latencies_ms)
    percentiles = np.percentile(latencies, (50, 95, 99)).tolist() if latencies.size else []
    return Speed(
        images_per_s=round(latencies.size / traffic.seconds, 3) if traffic.seconds else 0.0,
        latency_ms=Latency(*(round(value, 3) for value in percentiles)),
        answered=latencies.size,
        retries=traffic.retries,
        failed_repeats=traffic.failed_repeats,
        seconds=round(traffic.seconds, 3),
    )


def _version_warnings(traffic: Traffic, card: Card) -> list[str]:
    if set(traffic.answers_by_version) <= {str(card.model_version)}:
        return []
    answers = ", ".join(f"{count} by version {number}" for number, count in sorted(traffic.answers_by_version.items()))
    return [f"the model changed during the replay, so the AP mixes two models; the answers were {answers}"]


def _image_ids(records: Sequence[Record]) -> tuple[Sequence[int | str], list[str]]:
    packed = [record.notes["image_id"] for record in records if "image_id" in record.notes]
    if not packed:
        return image_ids([record.key for record in records]), []
    ids = [record.notes.get("image_id", record.key) for record in records]
    numbers = [one for one in packed if isinstance(one, int)]
    only_failures_lack_one = all(isinstance(one, int) or record.error for one, record in zip(ids, records, strict=True))
    if only_failures_lack_one and numbers == packed:
        spare = itertools.count(max(numbers) + 1)  # for samples that lost theirs; pycocotools cannot mix in text
        ids = [one if isinstance(one, int) else next(spare) for one in ids]
    if len(set(ids)) == len(ids):
        return ids, []
    warning = "the shards repeat image ids, so detections.json numbers the images as ground_truth.json lists them"
    return range(1, len(records) + 1), [warning]
