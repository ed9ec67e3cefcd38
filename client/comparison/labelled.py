"""Two replays: which is better by the labels, and which objects changed hands."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalidet.client.comparison.pictures import sample_pictures
from dalidet.client.comparison.result import ClassChange, Contender, Result
from dalidet.client.comparison.sides import Side, in_one_numbering, in_one_order
from dalidet.client.comparison.trade import measure_trade
from dalidet.client.comparison.wording import reason_for
from dalidet.client.metrics.caveats import listed
from dalidet.client.metrics.mistakes import BoxKind, ErrorAnalysis, analyse_errors
from dalidet.client.metrics.tables import Flags, Floats, Tables
from dalidet.client.metrics.verdicts.change import measure_changes
from dalidet.client.metrics.verdicts.equality import have_equal_answers
from dalidet.client.report.cases import Cases, worst_cases
from dalidet.client.report.explanation import mark_of
from dalidet.client.report.figures import Figure, Gallery, Mark, Panel, Tally
from dalidet.client.report.wording import counted
from dalidet.data.classes import Names, category_by_class
from dalidet.data.shards.shapes import called
from dalidet.errors import InputError
from dalidet.thresholds import classes_called

_TALLIES = (
    Tally("lost", ["lost"], [1]),
    Tally("gained", ["gained"]),
    Tally("found by both", ["both"]),
    Tally("missed by both", ["neither"]),
    Tally("false in the base", ["false"]),
    Tally("false in the new model", ["false"], [1]),
)


@dataclass(frozen=True, eq=False)
class _Analysed:
    """One side, at the threshold that gives it as many false boxes as the other."""

    side: Side
    tables: Tables
    analysis: ErrorAnalysis
    min_score: float

    @property
    def finds(self) -> Flags:
        return self.analysis.found_at >= self.min_score

    def contender(self) -> Contender:
        metrics = self.side.metrics
        speed = {"images_per_s": metrics.speed.images_per_s, "latency_ms": metrics.speed.latency_ms}
        conditions = {"min_score": self.min_score, "concurrency": metrics.conditions.concurrency}
        return Contender.of(self.side.folder, metrics.build, failed=metrics.failed, **conditions, **speed)

    def marks(self, image: int, lost: Flags, gained: Flags, classes: set[int]) -> list[Mark]:
        """This side's own boxes, and the labels of what it misses. The objects that changed hands come first."""
        tables, truth, found, is_object = self.tables, self.tables.truth, self.tables.found, self.tables.objects
        ranked = []
        for row in (row for row in truth.rows_of(image) if is_object[row]):
            score, is_changed = self.analysis.found_at[row], lost[row] or gained[row]
            if score >= self.min_score:
                mark = mark_of(tables, found, self.analysis.found_by[row], "found" if is_changed else "both", score)
            else:
                kind = "lost" if lost[row] else "gained" if gained[row] else "neither"
                near_miss = f" (scored {math.floor(round(100 * score, 6)) / 100:.2f})" if score >= 0.01 else ""
                mark = mark_of(tables, truth, row, kind, score, f"missed{near_miss}")._replace(score=None)
            ranked.append(((not is_changed, truth.categories[row] not in classes), mark))
        for row in found.rows_of(image):
            if found.scores[row] >= self.min_score and self.analysis.kinds[row] > BoxKind.RIGHT:
                mark = mark_of(tables, found, row, "false", found.scores[row])
                ranked.append(((True, found.categories[row] not in classes), mark))
        return [mark for _, mark in sorted(ranked, key=lambda pair: pair[0])]


def compare_replays(
    base: Side,
    new: Side,
    *,
    max_drop: float,
    gated: Sequence[str],
    numbering: Names | None,
    shards: list[str] | None,
) -> tuple[Result, dict[str, Gallery]]:
    base, new = in_one_order(base, new)
    tables = in_one_numbering(base, new, numbering)
    if not tables[0].objects.any():
        raise InputError(
            "the labels hold no objects, so there is no AP to compare; compare two runs of predict instead"
        )
    equal_answers = have_equal_answers(*tables, max(side.run.card.max_detections for side in (base, new)))
    changes = measure_changes(*tables, max_drop, _categories_called(gated, tables[0]), equal_answers=equal_answers)
    analyses = analyse_errors(tables[0]), analyse_errors(tables[1])
    trade = measure_trade(tables, analyses)
    before = _Analysed(base, tables[0], analyses[0], trade.base.min_score)
    after = _Analysed(new, tables[1], analyses[1], trade.new_at_equal_false_boxes.min_score)
    lost, gained = before.finds & ~after.finds, after.finds & ~before.finds
    counts = [Counter(tables[0].truth.categories[one].tolist()) for one in (lost, gained)]
    by_class = [
        ClassChange(**vars(one), id=number, lost=counts[0][number], gained=counts[1][number])
        for number, one in changes.by_class.items()
    ]
    by_class.sort(key=lambda one: (one.outcome != "failed", one.outcome is None, one.difference * one.objects))
    gates = [changes.overall, *(one for one in by_class if one.outcome)]
    failures, doubts = (
        [reason_for(one, max_drop, one is gates[0], tables[0].measure.title) for one in gates if one.outcome == outcome]
        for outcome in ("failed", "not settled")
    )
    if unfair := base.failed_keys ^ new.failed_keys:
        failed = (
            f"{counted(len(unfair), 'sample')} failed in only one of the replays, where the objects count as missed"
        )
        doubts.append(f"{failed}. Run that replay again")
    if (task := base.run.card.task) != tables[0].measure.task:
        cause = "are not scored in both replays" if new.run.card.task == task else "are missing from the new model"
        doubts.append(f"the base's {called([task])} {cause}, so only the boxes are compared")
    at_fault = [one.id for one in by_class if one.outcome == "failed"]
    galleries, unpictured = _galleries(before, after, lost, gained, at_fault, shards)
    result = Result(
        outcome="failed" if failures else "not settled" if doubts else "passed",
        reasons=failures or doubts,
        warnings=_warnings(before, after, unpictured),
        samples=tables[0].images,
        base=before.contender(),
        new=after.contender(),
        max_drop=max_drop,
        equal_answers=equal_answers,
        model_labelled=base.metrics.model_labelled or new.metrics.model_labelled,
        scored_by=tables[0].measure.task,
        overall=changes.overall,
        by_size=changes.by_size,
        by_class=by_class,
        trade=trade,
    )
    return result, galleries


def _categories_called(texts: Sequence[str], tables: Tables) -> set[int]:
    labelled = np.unique(tables.truth.categories[tables.objects]).tolist()
    present = {number: tables.categories[number] for number in labelled}
    numbers: set[int] = set()
    for text in texts:
        named = [number for number, name in present.items() if name == text]
        own = named or list(category_by_class(present, {0: text})) or classes_called(text, present)
        if not own:
            known = listed(sorted(present.values()), 12)
            raise InputError(f"--class {text}: the labels have no object of that class; they have {known}")
        numbers.update(own)
    return numbers


def _galleries(
    before: _Analysed, after: _Analysed, lost: Flags, gained: Flags, at_fault: Sequence[int], shards: list[str] | None
) -> tuple[dict[str, Gallery], int]:
    """With the number of images that could not be read."""
    truth = before.tables.truth

    def cases_of(chosen: Flags, weights: Floats) -> Cases:
        some = truth[chosen]
        return worst_cases(some.images, some.categories, weights[chosen], np.unique(some.images), galleries=2)

    # An object counts for more the more its score changed, and above all in a class whose loss is confirmed.
    weights = np.abs(before.analysis.found_at.clip(0) - after.analysis.found_at.clip(0)) + 0.01
    losses = cases_of(lost, weights * (1 + 100 * np.isin(truth.categories, at_fault)))
    gains = cases_of(gained, weights)
    images = losses.images | gains.images
    pictures = sample_pictures((before.side, after.side), images, shards)

    def figure(image: int, classes: set[int]) -> Figure:
        panels = [
            Panel(
                pictures.get(image), one.marks(image, lost, gained, classes), f"{title}, at threshold {one.min_score:g}"
            )
            for title, one in (("Base", before), ("New", after))
        ]
        return Figure(before.side.records[image].name, panels)

    intro = "The base is at the threshold of its best F1, and the new model at one that gives no more false boxes."
    drawing = "A solid line is a model's own detection, and a dashed line is the label of an object that it misses."

    def gallery(cases: Cases, verb: str, changed: Flags, intro: str) -> Gallery:
        return cases.gallery(
            f"Objects that the new model {verb}: {changed.sum():,}",
            figure,
            intro=intro,
            class_heading=f"Objects of {{name}} that the new model {verb}: {{count}}",
            class_counts=Counter(truth.categories[changed].tolist()),
            tallies=_TALLIES,
            skeleton=before.side.run.card.skeleton,
        )

    galleries = {
        "cases": gallery(losses, "lost", lost, f"{intro} {drawing}"),
        "gains": gallery(gains, "gained", gained, drawing),
    }
    return galleries, len(images - pictures.keys())


def _warnings(before: _Analysed, after: _Analysed, unpictured: int) -> list[str]:
    warnings = []
    for one in (before, after):
        side = one.side
        if side.categories is None and side.class_names.items() - one.tables.categories.items():
            warnings.append(
                f"{side.folder} read the labels with its model's class numbers; here they are matched by name"
            )
        elif side.categories is None or side.categories.items() <= one.tables.categories.items():
            warnings += [f"{side.folder}: {warning}" for warning in side.metrics.warnings]
    first, second = (one.side.metrics for one in (before, after))
    if first.build.task == "boxes" != second.build.task:
        warnings.append(f"only the new model gives {called([second.build.task])}, so only the boxes are compared")
    if both := before.side.failed_keys & after.side.failed_keys:
        warnings.append(f"{len(both)} samples failed in both replays")
    if first.conditions.concurrency != second.conditions.concurrency:
        counts = f"{first.conditions.concurrency} and {second.conditions.concurrency}"
        warnings.append(
            f"the replays had {counts} images in flight; give both one --concurrency to compare their speed"
        )
    if unpictured:
        warnings.append(
            f"{unpictured} pictures are missing from the report; if the shards have moved, name them with --shards"
        )
    return warnings
