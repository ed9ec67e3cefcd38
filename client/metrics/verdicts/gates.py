"""Gates on a run: fixed limits, and losses that are too large for so few images to show by chance."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalidet.builds.card import TaskName
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import Tables
from dalidet.client.metrics.verdicts.bootstrap import draw_weights, interval_around, resampled_ap, unseen_loss
from dalidet.client.metrics.verdicts.equality import AgreementGate, judge_agreement
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES, Decision, judge
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.errors import InputError


@dataclass(frozen=True)
class Gate:
    name: str
    limit: float
    value: float | None
    passed: bool


@dataclass(frozen=True)
class Gates:
    """The limits that a user sets for a replay."""

    min_ap: float | None = None
    max_p99_ms: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.min_ap or 0) <= 1:
            raise InputError(
                f"--min-ap is from 0 to 1, as ap in metrics.json is; 45 points are 0.45, not {self.min_ap:g}"
            )
        if not 0 <= (self.max_p99_ms or 0) < math.inf:
            raise InputError(f"--max-p99-ms must be a positive number, not {self.max_p99_ms}")

    def judge(self, ap: float | None, p99_ms: float | None) -> list[Gate]:
        """A figure that could not be measured misses its gate."""
        checks = [("min_ap", self.min_ap, ap, operator.ge), ("max_p99_ms", self.max_p99_ms, p99_ms, operator.le)]
        return [
            Gate(name, limit, value, passed=value is not None and holds(value, limit))
            for name, limit, value, holds in checks
            if limit is not None
        ]


@dataclass(frozen=True)
class ApGate:
    """The served AP beside the reference's. There is no interval for fewer than `MIN_IMAGES`."""

    served: float
    reference: float
    floor: float
    passed: bool = False
    difference_interval: list[float] | None = None
    smallest_detectable_drop: float | None = None
    outcome: Decision = "not settled"
    samples_to_settle: int | None = None
    scored_by: TaskName = "boxes"

    @property
    def allowed_loss(self) -> float:
        return (1 - self.floor) * self.reference


@dataclass(frozen=True)
class AnswersGate:
    """How the served answers stand against the reference's."""

    outcome: Decision
    agreement: AgreementGate
    ap: ApGate | None


def judge_answers(labelled: Sequence[Pair], unlabelled: Sequence[Pair], ap: ApGate | None) -> AnswersGate:
    """Equal answers pass. Where they differ, the AP decides, but only for the samples that have labels.

    The AP of boxes cannot pass a model that also gives shapes.
    """
    agreement = judge_agreement([*labelled, *unlabelled])
    if ap is None:
        return AnswersGate(agreement.outcome, agreement, None)
    if not agreement.differences:
        ap = dataclasses.replace(ap, passed=agreement.passed, outcome=agreement.outcome, samples_to_settle=None)
    elif ap.outcome != "failed" and ap.scored_by == "boxes" and "shape_error" in agreement.margins:
        ap = dataclasses.replace(ap, passed=False, outcome=agreement.outcome, samples_to_settle=None)
    elif unlabelled and ap.outcome != "failed":
        rest = judge_agreement(unlabelled)
        if rest.outcome == "failed" or (ap.passed and rest.differences):
            return AnswersGate(rest.outcome, rest, ap)
    return AnswersGate(ap.outcome, agreement, ap)


def judge_ap(served: Tables, reference: Tables, floor: float) -> ApGate | None:
    """Both sides are scored on the same resamples, so that the luck of the images cancels. None without objects."""
    if served.measure.task != reference.measure.task:
        served, reference = served.by_boxes(), reference.by_boxes()
    served_ap, reference_ap = (score(tables).accuracy.ap for tables in (served, reference))
    if served_ap is None or reference_ap is None:
        return None
    gate = ApGate(served_ap, reference_ap, floor, scored_by=served.measure.task)
    if served.images < MIN_IMAGES:
        return gate
    weights, difference = draw_weights(served.images), served_ap - reference_ap
    resampled = resampled_ap(served, weights) - resampled_ap(reference, weights)
    unseen = unseen_loss(reference_ap, len(np.unique(served.truth.images[served.objects])))
    low, high = interval_around(difference, resampled, served.images, unseen=unseen)
    judged = judge(difference, (low, high), at_least=-gate.allowed_loss, samples=served.images, unseen=unseen)
    return dataclasses.replace(
        gate,
        passed=judged.outcome == "passed",
        difference_interval=[low, high],
        smallest_detectable_drop=gate.allowed_loss + high - difference,
        outcome=judged.outcome,
        samples_to_settle=judged.samples_to_settle,
    )
