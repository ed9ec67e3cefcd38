"""A result in a few sentences, the same in the terminal and in the report."""

from collections.abc import Sequence

from dalidet.client.metrics.measures import MEASURES
from dalidet.client.metrics.operating import Operating, Point
from dalidet.client.metrics.summary import Metrics
from dalidet.client.metrics.tables import LVIS_DETECTIONS
from dalidet.client.metrics.verdicts.equality import AgreementGate
from dalidet.client.metrics.verdicts.gates import ApGate
from dalidet.client.metrics.verdicts.verdict import Batching, Origin, StageFault, Verdict
from dalidet.data.datasets.dataset import MODEL_LABELLED
from dalidet.data.shards.shapes import called
from dalidet.thresholds import CONFIDENT

_BY_LVIS = (
    "The labels are federated, so AP follows LVIS's rules: a class counts only in the images that were checked for it, "
    f"with up to {LVIS_DETECTIONS} detections an image"
)

KIND_NAMES = {
    "wrong_class": "wrong class",
    "poor_box": "poor box",
    "wrong_class_and_box": "both wrong",
    "duplicate": "duplicate",
    "background": "background",
    "missed": "missed",
}


def points(ap: float | None) -> str:
    return "-" if ap is None else f"{100 * ap:.2f}"


def signed(difference: float | None) -> str:
    """In points."""
    return "-" if difference is None else f"{round(100 * difference, 2) + 0.0:+.2f}"  # adding 0 turns -0.00 into 0.00


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(signed, interval)) if interval else "-"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def model_labelled_lines(model_labelled: bool) -> list[str]:
    return [MODEL_LABELLED[0].upper() + MODEL_LABELLED[1:]] if model_labelled else []


def threshold_lines(thresholds: Operating) -> list[str]:
    overall, goal = thresholds.overall, thresholds.goal
    if not overall.best_f1:
        return ["No detection is right at any threshold"]
    lines = [f"Best F1 {percent(overall.best_f1.f1)} {_at(overall.best_f1)}"]
    if overall.safe:
        lines.append(f"Target {goal} holds with 95% confidence {_at(overall.safe)}")
    elif goal.share is not None:
        lines.append(f"No threshold can guarantee {goal}")
    return lines


def _at(point: Point) -> str:
    precision, recall = (
        " to ".join(f"{100 * end:.1f}" for end in one) for one in (point.precision_interval, point.recall_interval)
    )
    shares = f"precision {percent(point.precision)} ({precision}), recall {percent(point.recall)} ({recall})"
    return f"at threshold {point.min_score:g}: {shares}, {point.false_per_image:.2f} false boxes an image"


def task_lines(metrics: Metrics) -> list[str]:
    """The score of the model's own task, or the labels that no answer of this model can be scored on."""
    own, task = metrics.task_accuracy, metrics.build.task
    if not own:
        if others := [one for one in metrics.labelled_tasks if one != task]:
            return [f"The labels' {called(others)} are not scored, since this model gives none"]
        return []
    title = MEASURES[task].title
    lines = [f"{title} {points(own.ap)}; the thresholds, the mistakes and the AP by class also go by {called([task])}"]
    if own.ap_probiou is not None:
        lines.append(
            f"By ProbIoU, which Ultralytics reports, it is {points(own.ap_probiou)}: that measure blurs each box into "
            "a Gaussian, so it forgives small errors that the overlap of the polygons counts"
        )
    return lines


def gate_lines(metrics: Metrics) -> list[str]:
    lines = [f"{metrics.samples} samples, {metrics.failed} failed", *model_labelled_lines(metrics.model_labelled)]
    lines += task_lines(metrics)
    if metrics.rules == "lvis":
        lines.append(_BY_LVIS)
    if full := metrics.at_max_detections:
        figures = f"AP {points(full.ap)}, AP50 {points(full.ap50)}, AP75 {points(full.ap75)}, AR {points(full.ar)}"
        of_boxes = ", for the boxes" if metrics.task_accuracy else ""
        lines.append(f"At the build's max_detections of {full.max_detections}{of_boxes}: {figures}")
    if metrics.speed.failed_repeats:
        lines.append(f"The server failed {metrics.speed.failed_repeats} repeated requests")
    for gate in metrics.gates:
        value, limit, outcome = gate.value, gate.limit, "met" if gate.passed else "MISSED"
        if gate.name == "min_ap":
            title = MEASURES[metrics.build.task].title
            lines.append(f"Gate {outcome}: {title} {points(value)}, at least {points(limit)} required")
        else:
            lines.append(
                f"Gate {outcome}: p99 {'-' if value is None else round(value, 1)} ms, at most {limit:g} allowed"
            )
    return lines


def verdict_lines(verdict: Verdict) -> list[str]:
    """The reasons for the outcome first, then the figures, then what they were measured against."""
    unlabelled = f", {verdict.unlabelled} without labels" if 0 < verdict.unlabelled < verdict.samples else ""
    lines = [
        *(f"{one.stage}: {one.message} (on {_where(one)})" for one in verdict.findings),
        *(doubt[0].upper() + doubt[1:] for doubt in verdict.unsettled),
        *([_passing_line(verdict.agreement)] if verdict.passed else []),
        f"{verdict.samples} samples, {verdict.failed} failed{unlabelled}",
        _ap_line(verdict.ap, decides=bool(verdict.agreement.differences)),
        *model_labelled_lines(verdict.model_labelled),
        _agreement_line(verdict.agreement),
        *_shape_lines(verdict),
    ]
    if verdict.rules == "lvis":
        lines.append(_BY_LVIS)
    if pixels := verdict.pixels:
        lines.append(
            f"Pixels differ by {pixels.mean:.2f} levels of 255 on average, and by {pixels.largest:.1f} at most"
        )
    if verdict.batching.samples and not verdict.batching.differing:
        lines.append(_batching_line(verdict.batching, verdict.build.scheduling.max_batch_size))
    return [*lines, *_reference_lines(verdict.reference)]


def _passing_line(agreement: AgreementGate) -> str:
    if agreement.differences:
        return "The answers differ from the reference's by more than rounding, but the AP stays within its floor"
    return (
        f"The answers on {agreement.images} images are the reference's, within rounding. With 95% confidence, that "
        f"rules out a fault that spoils more than {agreement.spoiled_at_most:.1%} of such images, but not a rarer one"
    )


def _ap_line(ap: ApGate | None, *, decides: bool) -> str:
    if ap is None:
        return "There are no labelled objects, so there is no AP"
    line = f"{MEASURES[ap.scored_by].title} {points(ap.served)} served, {points(ap.reference)} for the reference"
    interval = ap.difference_interval
    if not (interval and decides):
        return line
    low, high = (points(round(end, 4) + 0.0) for end in interval)  # adding 0 turns -0.00 into 0.00
    floor = f"the floor allows a loss of {points(ap.allowed_loss)}"
    return f"{line}; the difference lies between {low} and {high} (95%), and {floor}"


def _agreement_line(agreement: AgreementGate) -> str:
    if agreement.share is None:
        return f"Neither side has a detection that scores {CONFIDENT} or more"
    return f"{agreement.share:.1%} of the two sides' {agreement.detections} confident detections match"


def _shape_lines(verdict: Verdict) -> list[str]:
    margins = verdict.agreement.margins
    if "shape_error" not in margins:
        return []
    median, most = margins["shape_error"].value, margins["shape_error_p90"].value
    shapes = called([verdict.build.task])
    return [f"Their {shapes} differ by {median:.2%} at the median, and by {most:.2%} at the 90th percentile"]


def _batching_line(batching: Batching, max_batch_size: int) -> str:
    same = f"{batching.samples} samples sent again alone got the same answers as under load"
    if batching.batch_size > 1:
        return f"{same} and in batches of {batching.batch_size}"
    if max_batch_size == 1:
        return f"{same}; the build runs one image at a time"
    return f"{same}, where the mean batch was {batching.mean_batch_size_under_load or 1:g}"


def _reference_lines(origin: Origin) -> list[str]:
    runner = f", run by {origin.runner}" if origin.runner else ""
    return [
        f"The reference is {origin.model}{runner}; its preprocessing is {origin.preprocessing}",
        f"It cannot show {origin.cannot_show or 'a fault that it shares with the server'}",
    ]


def _where(finding: StageFault) -> str:
    return finding.seen_on + (f" and {finding.count - 1} more" if finding.count > 1 else "")
