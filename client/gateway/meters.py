"""The gateway's Prometheus metrics. They count at its own thresholds, whatever a caller filters by."""

import collections
from collections.abc import Iterable
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from dalidet.client.gateway.ledger import Ledger
from dalidet.detections import Detections
from dalidet.thresholds import CONFIDENT

# With this, prometheus_client counts in a file for each process. That of a dead one stays, so no sum falls.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_SCORES = [step / 10 for step in range(1, 11)]
_STATUSES = (400, 401, 404, 408, 413, 422, 502, 503)


class Meters:
    def __init__(self, ledger: Ledger, usual_model: str) -> None:
        self._shown = registry = CollectorRegistry()
        if len(ledger) == 1:
            ProcessCollector(registry=registry)
        else:
            self._shown = CollectorRegistry()
            self._shown.register(_EachProcess(ledger))
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        confident, model = f"that score {CONFIDENT} or more, or as the thresholds say", ["model"]
        found = Counter("dalidet_detections", f"Detections {confident}", ["class", *model], registry=registry)
        empty = Counter("dalidet_empty_answers", f"Answers without any {confident}", model, registry=registry)
        best = Histogram("dalidet_best_score", "Each answer's best score", model, buckets=_SCORES, registry=registry)
        seconds = Histogram("dalidet_answer_seconds", "From a request to its answer", model, registry=registry)
        self._found_of = cache(found.labels)
        self._of_model = cache(lambda name: (empty.labels(name), best.labels(name), seconds.labels(name)))
        self._of_model(usual_model)
        self._refused = Counter("dalidet_refusals", "Requests that got an error", ["status"], registry=registry)
        for status in _STATUSES:
            self._refused.labels(status)  # a rate needs the 0 before the first

    def answered(self, model: str, found: Detections, kept: Detections, seconds: float) -> None:
        """`model` is the server's own name for it, never a caller's text, so the labels are few."""
        empty, best, durations = self._of_model(model)
        for class_id, count in collections.Counter(kept.class_ids.tolist()).items():
            self._found_of(kept.class_names.get(class_id, str(class_id)), model).inc(count)
        if not kept:
            empty.inc()
        best.observe(float(found.scores.max(initial=0)))
        durations.observe(seconds)

    def refused(self, status: int) -> None:
        self._refused.labels(status).inc()

    def text(self) -> bytes:
        return generate_latest(self._shown)


class _EachProcess:
    """CPU time, memory and open files, with the label `process`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for row, pid in enumerate(self._ledger.pids()):
            for one in ProcessCollector(pid=partial(int, pid), registry=None).collect():
                family = families.setdefault(one.name, Metric(one.name, one.documentation, one.type))
                family.samples += [sample._replace(labels={"process": str(row)}) for sample in one.samples]
        return families.values()
