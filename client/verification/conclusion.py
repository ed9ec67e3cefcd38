"""From what was measured to a verdict."""

from collections.abc import Collection, Sequence

from dalidet.builds.card import Card
from dalidet.client.metrics.caveats import full_warnings
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.equality import CLEAR, LIMITS, AgreementGate
from dalidet.client.metrics.verdicts.gates import AnswersGate, ApGate, judge_answers, judge_ap
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES
from dalidet.client.metrics.verdicts.liveness import FAINT, Liveness, best_score, judge_liveness
from dalidet.client.metrics.verdicts.reading import Misreading, find_misreading
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.metrics.verdicts.verdict import Batching, StageFault, Verdict
from dalidet.client.report.wording import points
from dalidet.client.runs.finished import Run
from dalidet.client.runs.records import Record
from dalidet.client.verification.comparison import Comparison
from dalidet.client.verification.references.reference import Reference
from dalidet.client.verification.shape_labels import check_against_labels
from dalidet.data.shards.shapes import called
from dalidet.thresholds import CONFIDENT

_MODEL_CHECKS = "head, box_format, channels, mean and std, and resize"
_NAME_CHECKS = {
    "model": "the class names and their numbering (--classes)",
    "shards": "the class names",
    "option": "the class names and the numbering that was given",
}


def conclude(
    run: Run,
    summary: Summary,
    comparison: Comparison,
    batching: Batching,
    original: Reference,
    *,
    ap_floor: float,
    strict: bool,
) -> Verdict:
    labelled, metrics, pairs = run.labelled(run.records), summary.metrics, comparison.pairs
    answers = _weigh_answers(run, summary, comparison, original, ap_floor)
    sizes_hw = [pairs[one.place].size_hw if one.place in pairs else None for one in labelled]
    liveness = judge_liveness(labelled, summary.tables, sizes_hw, metrics.accuracy.ap50) if labelled else None
    misreading = find_misreading(summary.tables, sizes_hw) if labelled else None

    findings = (
        comparison.findings()
        or _misread(misreading)
        or check_against_labels(summary.tables, sizes_hw, run.card)
        or _deadness(run, comparison.reference_records, liveness)
        or _loss(answers, comparison, run.card)
    )
    failed = bool(findings or summary.failures)
    doubts = [] if failed else _doubts(run, answers, liveness, misreading, batching)

    caveats = metrics.warnings if answers.ap else full_warnings(run.records, run.card, CONFIDENT)
    warnings = [*caveats, *comparison.warnings]
    if original.origin.weights_sha256 != run.card.weights_sha256:
        warnings.append("the reference's weights are not the files that the server was built from")
    return Verdict(
        passed=not failed and not doubts,
        exit_status=1 if failed or (strict and doubts) else 0,
        outcome="failed" if failed else "not settled" if doubts else "passed",
        stage=findings[0].stage if findings else None,
        findings=findings,
        unsettled=doubts,
        ap=answers.ap,
        liveness=liveness,
        misreading=misreading,
        agreement=answers.agreement,
        batching=batching,
        pixels=comparison.pixel_difference(),
        samples=metrics.samples,
        unlabelled=len(run.records) - len(labelled),
        failed=metrics.failed,
        failures=summary.failures,
        warnings=warnings,
        reference=original.origin,
        server=run.conditions.server,
        data=metrics.data,
        build=run.card,
        client=metrics.client,
        rules=metrics.rules,
        model_labelled=metrics.model_labelled,
    )


def _weigh_answers(
    run: Run, summary: Summary, comparison: Comparison, original: Reference, ap_floor: float
) -> AnswersGate:
    categories = run.categories
    if categories is None and original.class_names != run.card.class_names:
        categories = run.card.class_names
    records = run.labelled(comparison.reference_records)
    ap = judge_ap(summary.tables, tabulate(records, original.class_names, categories), ap_floor) if records else None
    places = {record.place for record in records}
    labelled = [pair for place, pair in comparison.pairs.items() if place in places]
    unlabelled = [pair for place, pair in comparison.pairs.items() if place not in places]
    return judge_answers(labelled, unlabelled, ap)


def _misread(misreading: Misreading | None) -> list[StageFault]:
    if misreading and misreading.outcome == "failed":
        return [StageFault("box_mapping", _fits_better(misreading), f"the {misreading.shape} pictures", 1)]
    return []


def _fits_better(misreading: Misreading) -> str:
    return (
        f"in {misreading.improved} of {misreading.images} {misreading.shape} pictures, the boxes fit their labels "
        f"better once they are rescaled along one axis (a mean IoU of {misreading.fit_if_rescaled:.2f}, against "
        f"{misreading.fit:.2f}); check whether the model measures boxes against its padded canvas or against the "
        "picture, and whether the recipe pads or stretches as training did"
    )


def _checks(run: Run) -> str:
    label_format = "" if run.is_packed else ", and the labels' label_format"  # packed labels have only one
    return f"check the recipe's {_MODEL_CHECKS}, {_NAME_CHECKS[run.naming]}{label_format}"


def _deadness(run: Run, expected: Sequence[Record], liveness: Liveness | None) -> list[StageFault]:
    served = run.records
    if liveness and liveness.outcome == "failed":
        message = f"{_finds_only(liveness)}, which is next to nothing, whatever the reference scores; {_checks(run)}"
    elif any(one.error is None for one in served) and (best := best_score([*served, *expected])) < FAINT:
        message = (
            f"neither side detects anything (the best score is {best:.3f}), so nothing was compared; use images that "
            f"show the model's objects, or check the recipe's {_MODEL_CHECKS}"
        )
    else:
        return []
    return [StageFault("detections", message, "all samples", 1)]


def _finds_only(liveness: Liveness) -> str:
    where = f" in the {liveness.shape} pictures" if liveness.shape else ""
    return f"the served model finds {liveness.found} of {liveness.objects} labelled objects{where}"


def _loss(answers: AnswersGate, comparison: Comparison, card: Card) -> list[StageFault]:
    """For answers that differ although every stage is clean."""
    if answers.outcome == "passed" or not answers.agreement.differences:
        return []
    if cut := _cut_short(comparison.pairs.values(), card.max_detections):
        message = (
            f"the build keeps {card.max_detections} boxes an image, and the reference has more that score {CLEAR} or "
            "more; build it with a higher --max-detections"
        )
        return [StageFault("detections", message, f"{cut} of {len(comparison.pairs)} samples", 1)]
    if answers.outcome != "failed":
        return []
    loss = "AP is below its floor" if answers.ap and answers.ap.outcome == "failed" else _differ(answers.agreement)
    if all(name.startswith("shape_") for name in answers.agreement.differences):
        return [StageFault(card.task, f"{loss}: the boxes are the reference's, but not the shapes", "all samples", 1)]
    precision = "" if card.precision == "fp32" else "--precision fp32 or "
    stage, cause = "network", f"the pixels are the reference's, so try {precision}a higher --max-detections"
    if comparison.other_sizes:
        stage = "resize"
        resize = "" if card.preprocessing.resize == "checkpoint" else ", or --resize checkpoint"
        cause = f"the canvas differs from the reference's sizes; try a larger one{resize}"
    return [StageFault(stage, f"{loss}: {cause}", "all samples", 1)]


def _cut_short(pairs: Collection[Pair], max_detections: int) -> int:
    """The full answers that leave out a clear detection of the reference's."""
    return sum(len(pair.served) == max_detections < (pair.expected.scores >= CLEAR).sum() for pair in pairs)


def _differ(agreement: AgreementGate) -> str:
    ways = ", and ".join(LIMITS[name][1] for name in agreement.differences[:2])
    return f"the answers differ from the reference's by more than rounding ({ways})"


def _doubts(
    run: Run, answers: AnswersGate, liveness: Liveness | None, misreading: Misreading | None, batching: Batching
) -> list[str]:
    """Each question that these samples leave open, and what would settle it."""
    doubts = []
    if liveness and liveness.outcome == "not settled":
        few = "too few to tell a dead model from a weak one"
        doubts.append(f"{_finds_only(liveness)}, {few}; use more, and {_checks(run)}")
    if misreading:
        doubts.append(f"{_fits_better(misreading)}. More {misreading.shape} pictures would settle it")
    if answers.outcome == "not settled":
        doubts.append(_answers_doubt(answers.agreement, answers.ap, run.card))
    if run.card.scheduling.max_batch_size > 1 and not batching.formed:
        doubts.append("no batch could be formed, so answers in a batch were not compared with answers alone")
    return doubts


def _answers_doubt(agreement: AgreementGate, ap: ApGate | None, card: Card) -> str:
    if not agreement.differences:
        few = f"{agreement.images} images, {agreement.images_with_detections} of them with detections, are too few"
        return f"the answers are the reference's, but {few} to pass; use at least {agreement.samples_to_settle}"
    if card.task != "boxes" and (ap is None or ap.scored_by != card.task):
        return f"{_differ(agreement)}; only labels with {called([card.task])} can show whether that costs accuracy"
    if ap is None or ap.passed:
        return f"{_differ(agreement)}; only labels for these images can show whether that costs accuracy"
    if not ap.difference_interval:
        return f"{_differ(agreement)}, and fewer than {MIN_IMAGES} labelled samples cannot show what that costs"
    loss = f"these samples do not rule out a loss of {points(-ap.difference_interval[0])} points of AP"
    return f"{_differ(agreement)}, and {loss}, which is beyond the floor; {_remedy(ap.samples_to_settle)}"


def _remedy(samples: int | None) -> str:
    if samples is None:
        return "the figure lies so near the floor that a hundred times the samples might not settle it"
    return f"about {samples:,} labelled samples would settle it"
