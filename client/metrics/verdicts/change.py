"""How the AP changed from one model to another on the same images, and how sure that is."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dalidet.client.metrics.matching import objects_of_size
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import SIZES, Floats, Integers, Tables, rows_by_value
from dalidet.client.metrics.verdicts.bootstrap import (
    draw_weights,
    interval_around,
    mean_of_classes,
    resampled_by_class,
    unseen_loss,
)
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES, Decision, Interval, judge

MIN_IMAGES_OF_A_SUBSET = 5  # that hold a class or a size, for it to have an interval


@dataclass(frozen=True)
class Change:
    """Of AP, from 0 to 1. Only a gate has an `outcome`, and a class whose loss is confirmed."""

    name: str
    objects: int
    images: int  # that hold them
    ap_base: float
    ap_new: float
    difference: float  # new less base
    interval: list[float] | None = None  # 95%; those of the classes that have an outcome hold together
    outcome: Decision | None = None
    samples_to_settle: int | None = None
    # By an interval that holds for all the classes together. A loss must be beyond the allowed one.
    confirmed: Literal["loss", "gain"] | None = None


@dataclass(frozen=True)
class Changes:
    overall: Change
    by_size: list[Change]
    by_class: dict[int, Change]


def measure_changes(
    base: Tables, new: Tables, max_drop: float, gated: Collection[int] = (), *, equal_answers: bool = False
) -> Changes:
    """Both have the same labels, and are scored on the same resamples, so that the luck of the images cancels.

    With `equal_answers`, a gate needs no interval to pass: the loss that was measured must be an allowed one.
    """
    scores, weights, truth = (score(base), score(new)), draw_weights(base.images), base.truth

    def resample(size: str) -> dict[int, Floats]:
        before, after = (resampled_by_class(tables, weights, size) for tables in (base, new))
        return {number: after[number] - aps for number, aps in before.items() if number in after}

    def of_size(size: str, by_class: dict[int, Floats]) -> _Estimate:
        aps = (getattr(one.accuracy, "ap" if size == "all" else f"ap_{size}") or 0.0 for one in scores)
        images = truth.images[objects_of_size(base, size)]
        return _Estimate(_change(size, images, *aps), mean_of_classes(by_class.values(), len(weights)))

    resampled, labels = resample("all"), rows_by_value(truth.categories, np.flatnonzero(base.objects))
    overall = dataclasses.replace(of_size("all", resampled), is_whole=True)
    sizes = [of_size(size, resample(size)) for size in SIZES if size != "all" and objects_of_size(base, size).any()]
    classes = {
        one.id: _Estimate(
            _change(one.name, truth.images[labels[one.id]], one.ap or 0.0, other.ap or 0.0), resampled[one.id]
        )
        for one, other in zip(scores[0].per_class, scores[1].per_class, strict=True)
    }
    among = sum(one.has_interval for one in classes.values())

    def as_gate(estimate: _Estimate, gates: int) -> Change:
        change = estimate.judged(max_drop, base.images, among=gates)
        if equal_answers and change.difference >= -max_drop:
            return dataclasses.replace(change, outcome="passed", samples_to_settle=None)
        return change

    def of_class(number: int, estimate: _Estimate) -> Change:
        confirmed = estimate.confirmed(max_drop, among)
        if confirmed == "loss":
            return dataclasses.replace(estimate.measured(among), outcome="failed", confirmed=confirmed)
        change = as_gate(estimate, len(gated)) if number in gated else estimate.measured()
        return dataclasses.replace(change, confirmed=confirmed)

    by_class = {number: of_class(number, one) for number, one in classes.items()}
    return Changes(as_gate(overall, 1), [one.measured() for one in sizes], by_class)


def _change(name: str, objects_in: Integers, ap_base: float, ap_new: float) -> Change:
    return Change(name, len(objects_in), len(np.unique(objects_in)), ap_base, ap_new, ap_new - ap_base)


@dataclass(frozen=True, eq=False)
class _Estimate:
    change: Change
    resampled: Floats  # its difference
    is_whole: bool = False

    @property
    def has_interval(self) -> bool:
        return self.change.images >= (MIN_IMAGES if self.is_whole else MIN_IMAGES_OF_A_SUBSET)

    def measured(self, among: int = 1) -> Change:
        return dataclasses.replace(self.change, interval=list(self._interval(among)) if self.has_interval else None)

    def judged(self, max_drop: float, samples: int, among: int = 1) -> Change:
        change = self.measured(among)
        if not change.interval:
            return dataclasses.replace(change, outcome="not settled")
        (low, high), unseen = change.interval, unseen_loss(change.ap_base, change.images)
        # A gate that allows the loss of all the AP could not fail, so it passes only what is no loss at all.
        if max_drop >= change.ap_base > 0 and low < 0:
            return dataclasses.replace(change, outcome="not settled")
        judgement = judge(change.difference, (low, high), at_least=-max_drop, samples=samples, unseen=unseen)
        return dataclasses.replace(change, outcome=judgement.outcome, samples_to_settle=judgement.samples_to_settle)

    def confirmed(self, max_drop: float, among: int) -> Literal["loss", "gain"] | None:
        if not self.has_interval:
            return None
        low, high = self._interval(among)
        return "loss" if high < -max_drop else "gain" if low > 0 else None

    def _interval(self, among: int) -> Interval:
        """Resampling sees no doubt where a few objects all fare alike, so each end allows for some that do not."""
        change = self.change
        unseen = unseen_loss(change.ap_base, change.images)
        low, high = interval_around(change.difference, self.resampled, change.images, among=among, unseen=unseen)
        high += change.ap_base / change.objects
        return max(low, -1.0), min(high, 1.0)
