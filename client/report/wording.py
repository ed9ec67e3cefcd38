"""Figures and sentences that every report uses, and those of a replay."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import PurePath

from dalidet.client.metrics.measures import MEASURES
from dalidet.client.metrics.operating import Operating, Point
from dalidet.client.metrics.summary import Metrics
from dalidet.client.metrics.tables import COCO_DETECTIONS, LVIS_DETECTIONS
from dalidet.client.metrics.verdicts.gates import Gate
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES
from dalidet.client.report.statement import Statement
from dalidet.data.datasets.dataset import MODEL_LABELLED
from dalidet.data.shards.shapes import called

BY_LVIS = (
    "The labels say which classes each image was checked for, so AP follows LVIS's rules: a class counts only in those "
    f"images, and up to {LVIS_DETECTIONS} detections count in each."
)

KIND_NAMES = {
    "wrong_class": "wrong class",
    "poor_box": "poor box",
    "wrong_class_and_box": "wrong class and poor box",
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


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def sentence(clause: str) -> str:
    """Gives `clause` a capital and a full stop, unless it is empty or ends in a colon."""
    return clause and clause[0].upper() + clause[1:] + ("" if clause.endswith((".", ":")) else ".")


def model_labelled_lines(model_labelled: bool) -> list[str]:
    return [sentence(MODEL_LABELLED)] if model_labelled else []


def threshold_lines(thresholds: Operating) -> list[str]:
    overall, goal = thresholds.overall, thresholds.goal
    if not (best := overall.best_f1):
        return ["No detection is right at any threshold."]
    lines = [f"The best balance of precision and recall (F1 {percent(best.f1)}) is at {_at(best)}"]
    if overall.safe:
        lines.append(f"With 95% confidence, the target of {goal} is met at {_at(overall.safe)}")
    elif goal.share is not None:
        lines.append(f"No threshold can guarantee {goal}.")
    return lines


def _at(point: Point) -> str:
    precision, recall = (
        " to ".join(f"{100 * end:.1f}" for end in one) for one in (point.precision_interval, point.recall_interval)
    )
    return (
        f"threshold {point.min_score:g}. There {percent(point.precision)} of the boxes are right (95% interval "
        f"{precision}) and {percent(point.recall)} of the objects are found ({recall}), with "
        f"{point.false_per_image:.2f} false boxes an image."
    )


def replay_statement(metrics: Metrics) -> Statement:
    """It has an outcome only if a gate was set or a sample failed: a score alone neither passes nor fails."""
    score, gates = _score(metrics), [_gate_line(gate, metrics) for gate in metrics.gates]
    lead = [_origin_line(metrics), *_roughness_lines(metrics), *model_labelled_lines(metrics.model_labelled)]
    details = _scoring_lines(metrics)
    if metrics.passed and not gates:
        no_gate = "No gate was set, so this is neither a pass nor a failure. --min-ap and --max-p99-ms set one."
        return Statement(None, score, lead, [*details, no_gate])
    faults = [_shortfall(gate, metrics) for gate in metrics.gates if not gate.passed]
    if repeats := metrics.speed.failed_repeats:
        faults.insert(0, f"the server failed {counted(repeats, 'repeated request')}")
    if metrics.failed:
        faults.insert(0, f"{metrics.failed:,} of {counted(metrics.samples, 'sample')} got no answer")
    if faults:
        return Statement("failed", ", and ".join(faults), [f"{score}.", *gates, *lead], details)
    return Statement("passed", score, [*gates, *lead], details)


def _score(metrics: Metrics) -> str:
    model = metrics.build.model
    name = PurePath(model).name if PurePath(model).is_absolute() else model
    if (ap := (metrics.task_accuracy or metrics.accuracy).ap) is None:
        return f"{name} answered {counted(metrics.samples - metrics.failed, 'sample')}, and there is no AP"
    return f"{name} scores {MEASURES[metrics.scored_by].title} {points(ap)} on {counted(metrics.samples, 'image')}"


def _origin_line(metrics: Metrics) -> str:
    build, (first, *others) = metrics.build, metrics.data.shards
    data = first + (f" and {counted(len(others), 'more shard')}" if others else "")
    date = f" on {datetime.fromisoformat(metrics.ended):%Y-%m-%d at %H:%M} UTC" if metrics.ended else ""
    served = f"the {build.engine} engine in {build.precision} on a {build.device.upper()}"
    return f"The data is {data}. It was replayed{date}, through {served}."


def _roughness_lines(metrics: Metrics) -> list[str]:
    if metrics.accuracy.ap is None or metrics.samples >= MIN_IMAGES:
        return []
    return ["So few images give only a rough AP. On other images it may be far higher or lower."]


def _gate_line(gate: Gate, metrics: Metrics) -> str:
    outcome = "met" if gate.passed else "MISSED"
    if gate.name == "min_ap":
        value = "not measured" if gate.value is None else points(gate.value)
        return f"Gate {outcome}: {MEASURES[metrics.build.task].title} {value}, at least {points(gate.limit)} required."
    latency = "not measured" if gate.value is None else f"{gate.value:,.1f} ms"
    return f"Gate {outcome}: p99 latency {latency}, at most {gate.limit:g} ms allowed."


def _shortfall(gate: Gate, metrics: Metrics) -> str:
    if gate.name == "min_ap":
        title = MEASURES[metrics.build.task].title
        if gate.value is None:
            return f"there is no {title} to check against --min-ap"
        return f"{title} {points(gate.value)} is below the required {points(gate.limit)}"
    if gate.value is None:
        return "there is no latency to check against --max-p99-ms"
    return f"the p99 latency of {gate.value:,.1f} ms is above the allowed {gate.limit:g} ms"


def _scoring_lines(metrics: Metrics) -> list[str]:
    lines = [*_task_lines(metrics), *([BY_LVIS] if metrics.rules == "lvis" else [])]
    if full := metrics.at_max_detections:
        figures = f"AP {points(full.ap)}, AP50 {points(full.ap50)}, AP75 {points(full.ap75)}"
        rule = (
            "" if metrics.rules == "lvis" else f"COCO's AP counts {COCO_DETECTIONS} detections of a class in an image. "
        )
        lines.append(
            f"{rule}With all {full.max_detections} detections that the build allows, the boxes score {figures} and "
            f"an average recall of {points(full.ar)}."
        )
    return lines


def _task_lines(metrics: Metrics) -> list[str]:
    """What the model's own task is scored by, or the labels that no answer of this model can be scored on."""
    own, task = metrics.task_accuracy, metrics.build.task
    if not own:
        if others := [one for one in metrics.labelled_tasks if one != task]:
            return [f"The labels' {called(others)} are not scored, since this model gives none."]
        return []
    lines = [
        f"The thresholds, the mistakes and the AP of each class go by the {called([task])}, not the upright boxes."
    ]
    if own.ap_probiou is not None:
        lines.append(
            f"By ProbIoU, which Ultralytics reports, the AP is {points(own.ap_probiou)}. That measure blurs each box "
            "into a Gaussian, so it forgives small errors that the overlap of the polygons counts."
        )
    return lines
