"""From what was measured to a verdict."""

from collections.abc import Sequence

from dalidet.builds.card import Card
from dalidet.client.metrics.summary import Summary
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.gates import AgreementGate, ApGate, judge_agreement, judge_ap
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES
from dalidet.client.metrics.verdicts.liveness import FAINT, Liveness, best_score, judge_liveness
from dalidet.client.metrics.verdicts.verdict import Batching, StageFault, Verdict
from dalidet.client.report.wording import points
from dalidet.client.runs.finished import Run
from dalidet.client.runs.records import Record
from dalidet.client.verification.comparison import Comparison
from dalidet.client.verification.references.reference import Reference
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
    labelled, metrics = run.labelled(run.records), summary.metrics
    categories = run.categories
    if categories is None and original.class_names != run.card.class_names:
        categories = run.card.class_names
    expected = tabulate(run.labelled(comparison.reference_records), original.class_names, categories)
    ap = judge_ap(summary.tables, expected, ap_floor) if labelled else None
    liveness = judge_liveness(labelled, summary.tables, metrics.accuracy.ap50) if labelled else None
    agreement = judge_agreement(comparison.agreements)

    findings = comparison.findings() or _deadness(run, comparison.reference_records, liveness)
    if not findings and ap and not ap.passed:
        findings = [_cause_of_loss(comparison, run.card, "AP")]
    if not findings and (not ap or run.unlabelled) and not agreement.passed:
        findings = [_cause_of_loss(comparison, run.card, "agreement")]
    failed = bool(findings or summary.failures)
    doubts = [] if failed else _doubts(run, ap, agreement, liveness, batching)

    warnings = [*(metrics.warnings if ap else []), *comparison.warnings]
    if original.origin.weights_sha256 != run.card.weights_sha256:
        warnings.append("the reference's weights are not the files that the server was built from")
    return Verdict(
        passed=not failed and not (strict and doubts),
        outcome="failed" if failed else "not settled" if doubts else "passed",
        stage=findings[0].stage if findings else None,
        findings=findings,
        unsettled=doubts,
        ap=ap,
        liveness=liveness,
        agreement=agreement,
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
    return f"the served model finds {liveness.found} of {liveness.objects} labelled objects"


def _cause_of_loss(comparison: Comparison, card: Card, measure: str) -> StageFault:
    """For a loss that no stage explains: the recipe's canvas where it is not the reference's, else its precision."""
    precision = "" if card.precision == "fp32" else "--precision fp32 or "
    stage, cause = "network", f"the pixels are the reference's, so try {precision}a higher max_detections"
    if comparison.other_sizes:
        stage = "resize"
        resize = "" if card.preprocessing.resize == "checkpoint" else ", or --resize checkpoint"
        cause = f"the canvas differs from the reference's sizes; try a larger one{resize}"
    return StageFault(stage, f"{measure} is below its floor: {cause}", "all samples", 1)


def _doubts(
    run: Run, ap: ApGate | None, agreement: AgreementGate, liveness: Liveness | None, batching: Batching
) -> list[str]:
    """Each question that these samples leave open, and what would settle it."""
    doubts = []
    if liveness and liveness.outcome == "not settled":
        few = "too few to tell a dead model from a weak one"
        doubts.append(f"{_finds_only(liveness)}, {few}; use more, and {_checks(run)}")
    if (ap or agreement).outcome == "not settled":
        doubts.append(_ap_doubt(ap) if ap else _agreement_doubt(agreement))
    if run.card.scheduling.max_batch_size > 1 and not batching.formed:
        doubts.append("no batch could be formed, so answers in a batch were not compared with answers alone")
    return doubts


def _ap_doubt(ap: ApGate) -> str:
    if not ap.difference_interval:
        return f"fewer than {MIN_IMAGES} labelled samples can neither show a loss of AP nor rule one out; use more"
    loss = f"these samples do not rule out a loss of {points(-ap.difference_interval[0])} points of AP"
    return f"{loss}, which is beyond the floor; {_remedy(ap.samples_to_settle, 'labelled ')}"


def _agreement_doubt(agreement: AgreementGate) -> str:
    if agreement.share is None:
        return f"no detection scores {CONFIDENT} or more, so agreement cannot be judged; labels would settle it"
    if not agreement.interval:
        return f"fewer than {MIN_IMAGES} samples can neither show a loss nor rule one out; use more"
    share = f"these samples allow an agreement as low as {agreement.interval[0]:.1%}"
    return f"{share}, and its floor is {agreement.floor:.0%}; {_remedy(agreement.samples_to_settle)}"


def _remedy(samples: int | None, kind: str = "") -> str:
    if samples is None:
        return "the figure lies so near the floor that a hundred times the samples might not settle it"
    return f"about {samples:,} {kind}samples would settle it"
