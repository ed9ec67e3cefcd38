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
from dalidet.client.report.wording import counted, points, sentence
from dalidet.client.runs.finished import Run
from dalidet.client.runs.records import Record
from dalidet.client.verification.comparison import Comparison
from dalidet.client.verification.references.reference import Reference
from dalidet.client.verification.remedies import SET_THIS, recipe_lines, with_remedy
from dalidet.client.verification.shape_labels import check_against_labels
from dalidet.data.shards.shapes import called
from dalidet.thresholds import CONFIDENT

_ONNX_CHECKS = (
    "head, box_format, channels, mean, std and resize in the recipe (dalidet build --check finds the last four)"
)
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
        [with_remedy(fault, run.card, original) for fault in comparison.findings()]
        or _misread(misreading, run.card)
        or check_against_labels(summary.tables, sizes_hw, run.card)
        or _deadness(run, comparison.reference_records, liveness)
        or _loss(answers, comparison, run.card)
    )
    failed = bool(findings or summary.failures)
    doubts = {} if failed else _doubts(run, answers, liveness, misreading, batching, comparison)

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
        unsettled=list(doubts.values()),
        open_question=next(iter(doubts), ""),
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


def _misread(misreading: Misreading | None, card: Card) -> list[StageFault]:
    if not misreading or misreading.outcome != "failed":
        return []
    message = f"the boxes are squeezed or stretched along one axis in {misreading.shape} pictures"
    where, evidence = f"the {misreading.shape} pictures", _fits_better(misreading)
    return [StageFault("box_mapping", message, where, evidence=evidence, remedy=_frame_checks(card))]


def _fits_better(misreading: Misreading) -> str:
    return (
        f"in {misreading.improved} of {misreading.images} {misreading.shape} pictures, the boxes fit their labels "
        f"better once they are rescaled along one axis: their mean overlap (IoU) rises from {misreading.fit:.2f} to "
        f"{misreading.fit_if_rescaled:.2f}"
    )


def _frame_checks(card: Card) -> str:
    resize = 'resize in the recipe to "letterbox" if training padded the pictures, or to "stretch" if it did not'
    if card.onnx:
        return f"set {resize}"
    return (
        'set boxes_relative_to in the recipe to "canvas" if the model learned its boxes on the padded picture, or to '
        f'"image" if not. Also set {resize}'
    )


def _checks(run: Run) -> str:
    checks = [_NAME_CHECKS[run.naming]]
    if not run.is_packed:  # packed labels have only one format
        checks.append("the recipe's label_format")
    if run.card.onnx:
        checks.append(_ONNX_CHECKS)
    return f"check {', then '.join(checks)}"


def _deadness(run: Run, expected: Sequence[Record], liveness: Liveness | None) -> list[StageFault]:
    served = run.records
    if liveness and liveness.outcome == "failed":
        message, remedy = _finds_only(liveness), _checks(run)
        evidence = "that is next to nothing, so it fails even if the reference does no better"
    elif any(one.error is None for one in served) and (best := best_score([*served, *expected])) < FAINT:
        message = "neither the served model nor its reference detects anything"
        evidence = f"the best score is {best:.3f}, so there was nothing to compare"
        remedy = "use images that show the model's objects" + (f", or check {_ONNX_CHECKS}" if run.card.onnx else "")
    else:
        return []
    return [StageFault("detections", message, "all samples", evidence=evidence, remedy=remedy)]


def _finds_only(liveness: Liveness) -> str:
    where = f" in the {liveness.shape} pictures" if liveness.shape else ""
    return f"the served model finds {liveness.found:,} of {counted(liveness.objects, 'labelled object')}{where}"


def _loss(answers: AnswersGate, comparison: Comparison, card: Card) -> list[StageFault]:
    """For answers that differ although every stage is clean."""
    if answers.outcome == "passed" or not answers.agreement.differences:
        return []
    if cut_short := _cut_short(comparison.pairs.values(), card.max_detections):
        return [cut_short]
    if answers.outcome != "failed":
        return []
    message, evidence = "the served model's answers are not the reference's", _differ(answers.agreement)
    if (ap := answers.ap) and ap.outcome == "failed":
        message = (
            f"the served model is less accurate than its reference, by {points(ap.reference - ap.served)} points of AP"
        )
        evidence = f"--ap-floor allows a drop of {points(ap.allowed_loss)} points. {sentence(evidence)}"
    if all(name.startswith("shape_") for name in answers.agreement.differences):
        remedy = f"the boxes agree, so check how the model's {called([card.task])} were exported"
        return [StageFault(card.task, message, "all samples", evidence=evidence, remedy=remedy)]
    stage, remedy, recipe = "network", "the pixels agree, so try a higher --max-detections in the build", ""
    if comparison.other_sizes:
        stage, remedy = "resize", _other_sizes(card)
    elif card.precision != "fp32":
        remedy = "the pixels agree, so fp16 may be too coarse for this model. Put this in the recipe, and build again:"
        recipe = recipe_lines(precision="fp32")
    return [StageFault(stage, message, "all samples", 1, evidence, remedy, recipe)]


def _other_sizes(card: Card) -> str:
    cause = "the server resizes images to other sizes than the reference does"
    if card.onnx and card.shapes_hw:
        return f"{cause}. Name a reference that takes any size, or build again with rect = false under [onnx]"
    if given := [key for key in ("canvas", "resize") if key in card.recipe]:
        return f"{cause}. Build again without {' and '.join(f'--{key}' for key in given)}, in the recipe too"
    return f"{cause}. Build again with a larger --canvas"


def _cut_short(pairs: Collection[Pair], max_detections: int) -> StageFault | None:
    """The fault of full answers that leave out a clear detection of the reference's."""
    cut = sum(len(pair.served) == max_detections < (pair.expected.scores >= CLEAR).sum() for pair in pairs)
    if not cut:
        return None
    return StageFault(
        "detections",
        f"the build keeps {counted(max_detections, 'box', 'boxes')} an image, which is too few",
        f"{cut:,} of {counted(len(pairs), 'sample')}",
        evidence=f"the reference has more detections than that with a score of {CLEAR} or more",
        remedy=SET_THIS,
        recipe=recipe_lines(max_detections=max(len(pair.expected) for pair in pairs)),
    )


def _differ(agreement: AgreementGate) -> str:
    ways = ", and ".join(LIMITS[name][1] for name in agreement.differences[:2])
    return f"the answers differ from the reference's by more than rounding: {ways}"


def _doubts(
    run: Run,
    answers: AnswersGate,
    liveness: Liveness | None,
    misreading: Misreading | None,
    batching: Batching,
    comparison: Comparison,
) -> dict[str, str]:
    """Each question that these samples leave open, with its evidence and what would settle it."""
    doubts = {}
    if liveness and liveness.outcome == "not settled":
        few = "So few labels cannot tell a broken model from a weak one"
        doubts["the served model finds almost none of the few labelled objects"] = (
            f"{_finds_only(liveness)}. {few}. Use more labelled images, and {_checks(run)}"
        )
    if misreading:
        more = f"More {misreading.shape} pictures would settle it. If it holds, {_frame_checks(run.card)}"
        doubts[f"the boxes may be misplaced in {misreading.shape} pictures"] = f"{_fits_better(misreading)}. {more}"
    if answers.outcome == "not settled":
        question, doubt = "there are too few images to tell", _answers_doubt(answers.agreement, answers.ap, run.card)
        if answers.agreement.differences:
            question = "these images do not show whether the served model is as accurate as its reference"
            doubt += f". The likely cause is that {_other_sizes(run.card)}" if comparison.other_sizes else ""
        doubts[question] = doubt
    if run.card.scheduling.max_batch_size > 1 and not batching.formed:
        doubts["the answers in a batch could not be checked"] = (
            "no batch could be formed, so answers in a batch were not compared with answers alone. Check that the "
            "repository's configs are as they were built, or build with --max-batch-size 1"
        )
    return doubts


def _answers_doubt(agreement: AgreementGate, ap: ApGate | None, card: Card) -> str:
    if not agreement.differences:
        sent = f"{counted(agreement.images, 'image')}, {agreement.images_with_detections:,} of them with detections"
        return (
            f"the answers are the reference's on {sent}. To pass, use at least {agreement.samples_to_settle:,} images"
        )
    differ = _differ(agreement)
    if card.task != "boxes" and (ap is None or ap.scored_by != card.task):
        return f"{differ}. Only labels with {called([card.task])} can show whether that costs accuracy"
    if ap is None or ap.passed:
        return f"{differ}. Only labels for these images can show whether that costs accuracy"
    if not ap.difference_interval:
        return f"{differ}. It takes at least {MIN_IMAGES} labelled images to measure what that costs"
    loss = f"These images do not rule out a loss of {points(-ap.difference_interval[0])} points of AP"
    return f"{differ}. {loss}, and --ap-floor allows {points(ap.allowed_loss)}. {_to_settle(ap.samples_to_settle)}"


def _to_settle(samples: int | None) -> str:
    if samples is None:
        return "Even a hundred times as many images might not settle it"
    return f"If the difference stays as it is, about {samples:,} labelled images would settle it"
