"""What `verify.json` says."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter

from dalidet.card import Card
from dalidet.client.metrics.gates import AgreementGate, ApGate
from dalidet.client.metrics.summary import Data, Failure
from dalidet.client.runs.run import Servers

VERDICT_VERSION = 1


@dataclass(frozen=True)
class StageFault:
    stage: str
    message: str
    seen_on: str  # the first sample that shows it
    count: int


@dataclass(frozen=True)
class Origin:
    """Of the reference."""

    model: str
    weights_sha256: str
    libraries: dict[str, str]
    preprocessing: str = "its own"
    runner: str = ""  # what ran it
    cannot_show: str = ""  # the faults that it would share with the server


@dataclass(frozen=True)
class Verdict:
    passed: bool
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

    def as_json(self) -> dict[str, Any]:
        return {"version": VERDICT_VERSION} | dataclasses.asdict(self) | {"build": self.build.model_dump(mode="json")}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(document)
