"""What is kept of a run's outcomes: a record for each sample, and a tally of the traffic."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal
from dalidet.admit.labels import FORMAT_ADVICE, as_rows, read_npy
from dalidet.boxes import layout_of
from dalidet.card import Card
from dalidet.client.rpc.connection import Inputs
from dalidet.client.rpc.dispatcher import Outcome
from dalidet.client.runs.jobs import Job, Place
from dalidet.data.sample import Notes
from dalidet.detections import Detections, Evaluation
from dalidet.errors import NOT_FINITE, InputError

_NO_TARGETS, _NO_DETECTIONS = np.zeros((0, 5), np.float32), Detections.empty()


class Sendable(Protocol):
    """What the send loop needs of a job."""

    @property
    def files(self) -> Inputs: ...

    @property
    def problem(self) -> InputError | None: ...

    @property
    def counts(self) -> bool: ...


class Fault(IntEnum):
    """Why a sample failed. The journal stores these numbers, and sends all but 0 again when it resumes."""

    SAMPLE = 0
    SERVER = 1
    NOT_FINITE = 2


@dataclass(frozen=True)
class Error:
    fault: Fault
    message: str


@dataclass(frozen=True)
class Record:
    """All that scoring needs of one sample."""

    place: Place
    key: str
    checksum: int
    notes: Notes
    targets: NDArray[np.float32]  # (m, 5), as in `Evaluation`
    detections: Detections = field(default_factory=Detections.empty)
    error: Error | None = None

    @property
    def name(self) -> str:
        """The one that its user knows: a packed sample's key is only a number."""
        return str(self.notes.get("file_name", self.key))


@dataclass
class Traffic:
    """What was sent over some stretch of time."""

    seconds: float = 0.0
    latencies_ms: "array[float]" = field(default_factory=lambda: array("f"))
    retries: int = 0
    failed_repeats: int = 0
    answers_by_version: Counter[str] = field(default_factory=Counter)

    def note(self, outcome: Outcome[Any]) -> None:
        self.retries += outcome.retries
        if outcome.error is None:
            self.latencies_ms.append(outcome.latency_ms)
            self.answers_by_version[outcome.model_version] += 1
        elif not outcome.tag.counts and not isinstance(outcome.error, InputError):
            self.failed_repeats += 1

    def add(self, other: "Traffic") -> None:
        """Adds all but its seconds, since the two may have run side by side."""
        self.latencies_ms.extend(other.latencies_ms)
        self.retries += other.retries
        self.failed_repeats += other.failed_repeats
        self.answers_by_version.update(other.answers_by_version)


def record_of(outcome: Outcome[Job], card: Card, *, scored: bool) -> Record:
    job, error = outcome.tag, None
    targets, found = _NO_TARGETS, _NO_DETECTIONS
    if outcome.error:
        fault = Fault.NOT_FINITE if str(outcome.error) == NOT_FINITE else Fault.SERVER
        message = str(outcome.error).replace(FORMAT_ADVICE, "") if "dalidet" in job.notes else str(outcome.error)
        error = Error(Fault.SAMPLE if isinstance(outcome.error, InputError) else fault, message)
    elif scored:
        evaluation = Evaluation.from_outputs(outcome.outputs, card.class_names)
        targets, found = evaluation.targets, evaluation.detections
    if scored and error:
        targets = _missed_objects(job, card)
    return Record(job.place, job.key, job.checksum, job.notes, targets, found, error)


def _missed_objects(job: Job, card: Card) -> NDArray[np.float32]:
    """The objects of a failed sample, read leniently. Nothing can match them, so only class and size matter."""
    try:
        rows = as_rows(read_npy(job.files.get("LABELS", b"")))
    except Refusal:
        return _NO_TARGETS
    point, other, classes = np.split(np.nan_to_num(rows, nan=-1.0).clip(-1e4, 2**24), [2, 4], axis=1)
    layout, normalised = layout_of(card.label_format)
    extent = np.abs(other - point if layout == "xyxy" else other)
    corner = point - extent / 2 if layout == "cxcywh" else point
    scale = max(card.preprocessing.canvas_hw or (1000,)) if normalised else 1  # the image's size is unknown
    boxes = np.hstack([corner, corner + extent]) * scale
    return np.hstack([boxes.clip(0, 5e4), np.floor(classes)]).astype(np.float32)
