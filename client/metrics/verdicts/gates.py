"""Gates on a run: fixed limits, and losses that are too large for so few images to show by chance."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import Tables
from dalidet.client.metrics.verdicts.bootstrap import draw_weights, interval_around, resampled_ap
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES, Decision, judge, share_interval
from dalidet.errors import InputError

MIN_AGREEMENT = 0.8

# The rule of three. Resampling cannot show a loss that happened to spare these objects, and one of 3 in n may have.
_UNSEEN_OBJECTS = 3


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
    passed: bool = True  # False only for a confirmed loss
    difference_interval: list[float] | None = None
    smallest_detectable_drop: float | None = None
    outcome: Decision = "not settled"
    samples_to_settle: int | None = None

    @property
    def allowed_loss(self) -> float:
        return (1 - self.floor) * self.reference


@dataclass(frozen=True)
class AgreementGate:
    share: float | None  # of either side's confident detections that the other has too
    detections: int
    floor: float
    passed: bool = True  # False only for a confirmed loss
    interval: list[float] | None = None
    outcome: Decision = "not settled"
    samples_to_settle: int | None = None


def unseen_loss(ap: float, objects: int) -> float:
    return ap * min(1, _UNSEEN_OBJECTS / objects)


def judge_ap(served: Tables, reference: Tables, floor: float) -> ApGate | None:
    """Both sides are scored on the same resamples, so that the luck of the images cancels. None without objects."""
    served_ap, reference_ap = (score(tables).accuracy.ap for tables in (served, reference))
    if served_ap is None or reference_ap is None:
        return None
    gate = ApGate(served_ap, reference_ap, floor)
    if served.images < MIN_IMAGES:
        return gate
    weights, difference = draw_weights(served.images), served_ap - reference_ap
    resampled = resampled_ap(served, weights) - resampled_ap(reference, weights)
    low, high = interval_around(difference, resampled, served.images)
    unseen = unseen_loss(reference_ap, int(served.objects.sum()))
    low -= unseen
    judged = judge(difference, (low, high), at_least=-gate.allowed_loss, samples=served.images, unseen=unseen)
    return dataclasses.replace(
        gate,
        passed=judged.outcome != "failed",
        difference_interval=[low, high],
        smallest_detectable_drop=gate.allowed_loss + high - difference,
        outcome=judged.outcome,
        samples_to_settle=judged.samples_to_settle,
    )


def judge_agreement(counts: Sequence[tuple[int, int]]) -> AgreementGate:
    """`counts` has each image's matched and confident detections."""
    matched, total = np.reshape(counts, (-1, 2)).T
    share, detections = float(matched.sum() / total.sum()) if total.any() else None, int(total.sum())
    if share is None or len(total) < MIN_IMAGES:
        return AgreementGate(share, detections, MIN_AGREEMENT)
    weights = draw_weights(len(total))
    drawn = weights @ total
    by_images = interval_around(share, (weights @ matched)[drawn > 0] / drawn[drawn > 0], len(total))
    # Resampling sees no doubt in a few detections that all match. Each is counted by both sides.
    by_detections = share_interval(share * detections / 2, detections / 2)
    low, high = np.clip([min(*by_images, *by_detections), max(*by_images, *by_detections)], 0, 1).tolist()
    judged = judge(share, (low, high), at_least=MIN_AGREEMENT, samples=len(total))
    passed = judged.outcome != "failed"
    return AgreementGate(
        share, detections, MIN_AGREEMENT, passed, [low, high], judged.outcome, judged.samples_to_settle
    )
