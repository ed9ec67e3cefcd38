"""What passes through a run: a job for each image, a record of its answer, and a tally of the traffic."""

import json
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from dalidet.detections import Detections
from dalidet.errors import NOT_FINITE, DalidetError, InputError

Place = tuple[int, int]  # the index of a shard or another file among all of the run's, and the position in it

NO_TARGETS = np.zeros((0, 5), np.float32)


@dataclass(frozen=True)
class Job:
    """An image, read and ready to send unless it has a `problem`."""

    place: Place
    key: str
    checksum: int  # by which a resumed run knows that its data is the same
    notes: Mapping[str, Any]
    files: Mapping[str, Any]
    problem: InputError | None = None
    is_repeat: bool = False  # sent again only to be timed


class Fault(IntEnum):
    """Why a job failed. The journal stores these numbers."""

    SAMPLE = 0
    SERVER = 1
    NOT_FINITE = 2

    @classmethod
    def of(cls, error: DalidetError) -> "Fault":
        if isinstance(error, InputError):
            return cls.SAMPLE
        return cls.NOT_FINITE if str(error) == NOT_FINITE else cls.SERVER


@dataclass(frozen=True)
class Error:
    fault: Fault
    message: str


@dataclass(frozen=True)
class Record:
    """What became of a job. Its detections are all that the model gave, before any threshold."""

    place: Place
    key: str
    checksum: int  # below 0 where it is not known
    notes: Mapping[str, Any]
    targets: NDArray[np.float32] = field(default_factory=lambda: NO_TARGETS)  # (m, 5), as in `Evaluation`
    detections: Detections = field(default_factory=Detections.empty)
    error: Error | None = None
    drawing: tuple[str, bytes] | None = None  # a file's name and content, which the journal does not keep
    notes_json: str = ""  # what the journal keeps in place of `notes`, where they are encoded already

    @property
    def name(self) -> str:
        """The one that its user knows: a packed sample's key is made up."""
        return str(self.notes.get("file_name", self.key))

    @property
    def checksum_without_shapes(self) -> int:
        """Equal for one sample in the replays of any two models, whatever their tasks."""
        return self.checksum ^ checksum_of_shapes(self.notes)


def checksum_of_shapes(notes: Mapping[str, Any]) -> int:
    """Of the labels' shapes in a replay's notes; 0 without any."""
    return xxhash.xxh3_64_intdigest(json.dumps(notes["shapes"]).encode()) >> 1 if "shapes" in notes else 0


class Turn(NamedTuple):
    """A job's place in the order of the results."""

    number: int
    begins_file: bool


class Delivery(NamedTuple):
    """A record on its way to the sink, with what its request cost."""

    turn: Turn
    record: Record
    is_repeat: bool
    latency_ms: float
    retries: int
    model_version: str  # empty if no model answered


@dataclass
class Traffic:
    """What was sent over some stretch of time."""

    seconds: float = 0.0
    latencies_ms: "array[float]" = field(default_factory=lambda: array("f"))
    retries: int = 0
    failed_repeats: int = 0
    answers_by_version: Counter[str] = field(default_factory=Counter)

    def note(self, delivery: Delivery) -> None:
        self.retries += delivery.retries
        error = delivery.record.error
        if error is None:
            self.latencies_ms.append(delivery.latency_ms)
            self.answers_by_version[delivery.model_version] += 1
        elif delivery.is_repeat and error.fault is not Fault.SAMPLE:
            self.failed_repeats += 1

    def add(self, other: "Traffic") -> None:
        """Adds all but its seconds, since the two may have run side by side."""
        self.latencies_ms.extend(other.latencies_ms)
        self.retries += other.retries
        self.failed_repeats += other.failed_repeats
        self.answers_by_version.update(other.answers_by_version)
