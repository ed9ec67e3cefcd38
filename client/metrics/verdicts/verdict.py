"""What `verify.json` says."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter

from dalidet.builds.card import Card
from dalidet.client.metrics.summary import Data, Failure
from dalidet.client.metrics.tables import Rules
from dalidet.client.metrics.verdicts.equality import AgreementGate
from dalidet.client.metrics.verdicts.gates import ApGate
from dalidet.client.metrics.verdicts.judgement import Decision
from dalidet.client.metrics.verdicts.liveness import Liveness
from dalidet.client.metrics.verdicts.reading import Misreading
from dalidet.client.runs.finished import Servers

VERDICT_VERSION = 1


@dataclass(frozen=True)
class StageFault:
    stage: str
    message: str  # the cause, in one clause
    seen_on: str  # the first sample that shows it
    count: int = 1
    evidence: str = ""  # what was measured
    remedy: str = ""  # what to do
    recipe: str = ""  # the lines of TOML that `remedy` introduces, if a setting mends it


@dataclass(frozen=True)
class Origin:
    """Of the reference."""

    model: str
    weights_sha256: str
    libraries: dict[str, str]
    preprocessing: str = "by its own code"  # how its images are resized and normalised
    runner: str = ""  # what ran it
    cannot_show: str = ""  # the faults that it would share with the server


@dataclass(frozen=True)
class Batching:
    """Of the samples that were sent again, alone and in batches."""

    samples: int
    differing: int
    batch_size: int  # the largest that they were sent in
    mean_batch_size_under_load: float | None

    @property
    def formed(self) -> bool:
        """Whether any sample is known to have run in a batch; under load, most must have."""
        return self.samples > 0 and (self.batch_size > 1 or (self.mean_batch_size_under_load or 1) >= 1.5)


@dataclass(frozen=True)
class PixelDifference:
    """Between the server's pixels and the reference's, in levels of 255."""

    mean: float
    largest: float


@dataclass(frozen=True)
class Verdict:
    passed: bool  # whether that is the outcome
    exit_status: int
    outcome: Decision
    stage: str | None  # the first that differs
    findings: list[StageFault]
    ap: ApGate | None
    agreement: AgreementGate
    samples: int
    failed: int
    failures: list[Failure]
    warnings: list[str]
    reference: Origin
    server: Servers
    data: Data
    build: Card
    client: str
    unsettled: list[str]  # why, if that is the outcome
    unlabelled: int  # samples
    liveness: Liveness | None
    misreading: Misreading | None
    batching: Batching
    pixels: PixelDifference | None
    rules: Rules
    model_labelled: bool = False
    open_question: str = ""  # the first of `unsettled`, in one clause

    def as_json(self) -> dict[str, Any]:
        return {"version": VERDICT_VERSION} | dataclasses.asdict(self) | {"build": self.build.model_dump(mode="json")}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(document)
