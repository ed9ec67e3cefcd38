"""What `compare.json` says."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from dalidet import __version__
from dalidet.builds.card import Card, TaskName
from dalidet.client.comparison.trade import Trade
from dalidet.client.metrics.summary import Latency
from dalidet.client.metrics.verdicts.change import Change
from dalidet.client.metrics.verdicts.judgement import Decision

COMPARISON_VERSION = 2


@dataclass(frozen=True)
class Contender:
    folder: str
    model: str
    weights_sha256: str
    build: str  # device, engine and precision
    failed: int
    min_score: float  # from which its boxes are counted and drawn
    images_per_s: float
    latency_ms: Latency = field(default_factory=Latency)
    concurrency: int | None = None

    @classmethod
    def of(cls, folder: object, card: Card, **figures: Any) -> Self:
        build = f"{card.device.upper()}, {card.engine}, {card.precision}"
        return cls(str(folder), card.model, card.weights_sha256, build, **figures)


@dataclass(frozen=True)
class ClassChange(Change):
    id: int = 0
    lost: int = 0  # objects that only the base finds
    gained: int = 0


@dataclass(frozen=True)
class Agreement:
    name: str
    shared: int  # pairs of detections
    only_base: int
    only_new: int
    share: float | None  # of either side's detections that the other has too

    @classmethod
    def of(cls, name: str, shared: int, only_base: int, only_new: int) -> Self:
        total = 2 * shared + only_base + only_new
        return cls(name, shared, only_base, only_new, 2 * shared / total if total else None)


@dataclass(frozen=True)
class Result:
    outcome: Decision | None  # two predictions have none
    reasons: list[str]  # for an outcome other than "passed"
    warnings: list[str]
    samples: int
    base: Contender
    new: Contender
    scored_by: TaskName = "boxes"  # whose overlap all the figures go by
    # Of two replays:
    max_drop: float | None = None
    equal_answers: bool = False
    model_labelled: bool = False
    overall: Change | None = None
    by_size: list[Change] = field(default_factory=list)
    by_class: list[ClassChange] = field(default_factory=list)
    trade: Trade | None = None
    # Of two predictions:
    agreement: Agreement | None = None
    agreement_by_class: list[Agreement] = field(default_factory=list)
    client: str = __version__

    @property
    def passed(self) -> bool | None:
        return self.outcome == "passed" if self.outcome else None

    def as_json(self) -> dict[str, Any]:
        headline = {name: getattr(self.overall, name, None) for name in ("ap_base", "ap_new", "difference", "interval")}
        return {"version": COMPARISON_VERSION, "passed": self.passed} | headline | dataclasses.asdict(self)
