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
_STATUSES = (400, 401, 408, 413, 422, 502, 503)


class Meters:
    def __init__(self, ledger: Ledger) -> None:
        self._shown = registry = CollectorRegistry()
        if len(ledger) == 1:
            ProcessCollector(registry=registry)
        else:
            self._shown = CollectorRegistry()
            self._shown.register(_EachProcess(ledger))
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        confident = f"that score {CONFIDENT} or more, or as --thresholds says"
        self._found = Counter("dalidet_detections", f"Detections {confident}", ["class"], registry=registry)
        self._found_of = cache(self._found.labels)
        self._empty = Counter("dalidet_empty_answers", f"Answers without any {confident}", registry=registry)
        self._best = Histogram("dalidet_best_score", "Each answer's best score", buckets=_SCORES, registry=registry)
        self._seconds = Histogram("dalidet_answer_seconds", "From a request to its answer", registry=registry)
        self._refused = Counter("dalidet_refusals", "Requests that got an error", ["status"], registry=registry)
        for status in _STATUSES:
            self._refused.labels(status)  # a rate needs the 0 before the first

    def answered(self, found: Detections, kept: Detections, seconds: float) -> None:
        for class_id, count in collections.Counter(kept.class_ids.tolist()).items():
            self._found_of(kept.class_names.get(class_id, str(class_id))).inc(count)
        if not kept:
            self._empty.inc()
        self._best.observe(float(found.scores.max(initial=0)))
        self._seconds.observe(seconds)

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
