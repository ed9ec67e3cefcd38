"""A verdict in sentences: the cause and what mends it first, then the figures and what they were measured against."""

from dalidet.client.metrics.measures import MEASURES
from dalidet.client.metrics.verdicts.equality import AgreementGate
from dalidet.client.metrics.verdicts.gates import ApGate
from dalidet.client.metrics.verdicts.verdict import Batching, Origin, StageFault, Verdict
from dalidet.client.report.statement import Statement
from dalidet.client.report.wording import BY_LVIS, counted, model_labelled_lines, points, sentence, signed, span
from dalidet.data.shards.shapes import called
from dalidet.thresholds import CONFIDENT


def statement_of(verdict: Verdict) -> Statement:
    details, agreement = _details(verdict), verdict.agreement
    if verdict.findings:
        first, *later = verdict.findings
        lead = [_evidence(first), *([sentence(first.remedy)] if first.remedy else [])]
        others = [f"The stage {one.stage} is also at fault: {one.message}. {_evidence(one)}" for one in later]
        return Statement("failed", first.message, lead, [*others, *details], first.recipe, first.stage)
    if verdict.outcome == "failed":
        finding = f"{verdict.failed:,} of {counted(verdict.samples, 'sample')} got no answer"
        return Statement(
            "failed", finding, ["Mend or remove the samples that are listed below, and run again."], details
        )
    if verdict.outcome == "not settled":
        return Statement("not settled", verdict.open_question, list(map(sentence, verdict.unsettled)), details)
    if agreement.differences and verdict.ap and (interval := verdict.ap.difference_interval):
        standing = "as accurate as its reference"
        if interval[0] > 0:
            standing = "more accurate than its reference"
        elif interval[1] < 0:
            standing = "as accurate as --ap-floor requires"
        lead = ["Its answers differ from the reference's by more than rounding, so the labels decided."]
        return Statement("passed", f"the served model is {standing}", lead, details)
    finding = f"the served model gives the same answers as its reference on {agreement.images:,} images"
    reach = (
        f"They differ only by rounding. With 95% confidence, that rules out a fault that spoils more than "
        f"{agreement.spoiled_at_most:.1%} of such images. To rule out a rarer one, use more images."
    )
    return Statement("passed", finding, [reach], details)


def _evidence(fault: StageFault) -> str:
    seen_on = fault.seen_on + (f" and {fault.count - 1:,} more" if fault.count > 1 else "")
    return f"{sentence(fault.evidence)} This was seen on {seen_on}.".lstrip()


def _details(verdict: Verdict) -> list[str]:
    sent = f"{counted(verdict.samples, 'sample')} went to the server, and {verdict.failed or 'none'} failed."
    if 0 < verdict.unlabelled < verdict.samples:
        sent += f" {verdict.unlabelled:,} of them had no labels."
    lines = [
        *_reference_lines(verdict.reference),
        sent,
        _ap_line(verdict.ap, decides=bool(verdict.agreement.differences)),
        *model_labelled_lines(verdict.model_labelled),
        *([BY_LVIS] if verdict.rules == "lvis" else []),
        _agreement_line(verdict.agreement),
        *_shape_lines(verdict),
    ]
    if pixels := verdict.pixels:
        lines.append(
            f"On a scale from 0 to 255, the pixels that the two models are given differ by {pixels.mean:.2f} on "
            f"average, and by {pixels.largest:.1f} at most."
        )
    if verdict.batching.samples and not verdict.batching.differing:
        lines.append(_batching_line(verdict.batching, verdict.build.scheduling.max_batch_size))
    return lines


def _ap_line(ap: ApGate | None, *, decides: bool) -> str:
    if ap is None:
        return "There are no labelled objects, so there is no AP."
    title = MEASURES[ap.scored_by].title
    line = f"{title} is {points(ap.served)} for the served model and {points(ap.reference)} for the reference"
    if not (ap.difference_interval and decides):
        return f"{line}."
    return (
        f"{line}: {signed(ap.served - ap.reference)} points (95% interval {span(ap.difference_interval)}; "
        f"--ap-floor {ap.floor:g} allows a drop of {points(ap.allowed_loss)})."
    )


def _agreement_line(agreement: AgreementGate) -> str:
    if agreement.share is None:
        return f"Neither model has a detection that scores {CONFIDENT} or more."
    confident = f"{counted(agreement.detections, 'detection')} that score {CONFIDENT} or more"
    return f"Of the two models' {confident}, {agreement.share:.1%} have a match in the other's answer, at any score."


def _shape_lines(verdict: Verdict) -> list[str]:
    margins = verdict.agreement.margins
    if "shape_error" not in margins:
        return []
    median, most = margins["shape_error"].value, margins["shape_error_p90"].value
    shapes = called([verdict.build.task])
    return [f"Half of their {shapes} differ by at most {median:.2%}, and nine in ten by at most {most:.2%}."]


def _batching_line(batching: Batching, max_batch_size: int) -> str:
    same = f"{counted(batching.samples, 'sample')} got the same answers when sent alone as under load"
    if batching.batch_size > 1:
        return f"{same}, and in batches of {batching.batch_size}."
    if max_batch_size == 1:
        return f"{same}. The build runs one image at a time."
    return f"{same}, where a batch held {batching.mean_batch_size_under_load or 1:g} images on average."


def _reference_lines(origin: Origin) -> list[str]:
    runner = f"is run by {origin.runner}, and " if origin.runner else ""
    return [
        f"The reference is {origin.model}, the original model. "
        f"It {runner}gets its images resized and normalised {origin.preprocessing}.",
        f"This check cannot show {origin.cannot_show or 'a fault that the reference shares with the server'}.",
    ]
