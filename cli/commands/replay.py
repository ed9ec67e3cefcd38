"""`dalidet replay` and `dalidet merge`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import print_failures, print_lines, print_statement, print_table, progress_bar
from dalidet.client.metrics.operating import Operating
from dalidet.client.metrics.summary import Failure, Metrics
from dalidet.client.report.wording import counted, percent, points, replay_statement, threshold_lines
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.data.shards.shapes import called
from dalidet.thresholds import THRESHOLDS_NAME

_THRESHOLDS_SHOWN = (0.1, 0.25, 0.5, 0.75, 0.9)


@options.with_access
def replay(
    shards: options.ShardsArgument,
    out: options.Out,
    url: options.Urls = None,
    name: options.Name = "",
    limit: options.Limit = None,
    classes: options.Classes = None,
    member: options.MemberOption = None,
    ensemble: Annotated[
        str,
        Option(
            metavar="NAME",
            help="evaluate scores the detections. sample only measures speed, through the ensemble that decodes "
            "whole samples.",
        ),
    ] = "evaluate",
    tile: options.Tile = False,
    min_ap: options.MinAp = None,
    max_p99_ms: options.MaxP99 = None,
    target_precision: options.TargetPrecision = None,
    target_recall: options.TargetRecall = None,
    repeat: Annotated[
        int,
        Option(
            min=1,
            metavar="N",
            help="Send the data N times, to measure speed for longer. Only the first pass is scored.",
        ),
    ] = 1,
    concurrency: options.Concurrency = None,
    timeout_s: options.Timeout = DEFAULT_TIMEOUT_S,
    patience_s: options.Patience = DEFAULT_PATIENCE_S,
    part: Annotated[
        str | None,
        Option(metavar="I/N", help="Replay only part I of N, counted from 0. dalidet merge joins the parts."),
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the shards over this Ray cluster.")] = None,
    processes: options.Processes = None,
    restart: Annotated[
        bool, Option("--restart", help="Start again. Without this, an unfinished replay in --out resumes.")
    ] = False,
    access: options.Access | None = None,
) -> None:
    """Measure a served model's accuracy and speed on labelled images."""
    arguments: dict[str, Any] = locals() | {"url": url or DEFAULT_URL}
    with progress_bar("Replaying") as show:
        metrics = client.replay(**arguments, on_progress=show)
    _conclude(metrics, out)


def merge(
    parts: Annotated[list[Path], Argument(metavar="DIR...", help="The --out folder of each part.")],
    out: options.Out,
    min_ap: options.MinAp = None,
    max_p99_ms: options.MaxP99 = None,
    target_precision: options.TargetPrecision = None,
    target_recall: options.TargetRecall = None,
) -> None:
    """Join the parts of a replay, or score one with other targets."""
    _conclude(client.merge(**locals()), out)


def _conclude(document: dict[str, Any], out: Path) -> None:
    """Prints what `metrics.json` holds, and exits 1 unless it passed."""
    metrics = Metrics.from_json(document)
    speed, conditions = metrics.speed, metrics.conditions
    statement = replay_statement(metrics)
    print_statement(statement)
    if metrics.accuracy.ap is not None:
        _print_accuracy(metrics)
    if metrics.thresholds:
        _print_thresholds(metrics.thresholds, out)
    if conditions.steps:
        print_lines()
        rows = [
            (step.name, f"{step.queue_ms:.1f}", f"{step.compute_ms:.1f}", f"{step.mean_batch_size:.1f}")
            for step in conditions.steps
        ]
        print_table(("step", "queue ms", "compute ms", "mean batch"), rows)
    print_lines()
    if speed.answered:
        latency = ", ".join(f"{name} {value:.1f} ms" for name, value in vars(speed.latency_ms).items())
        load = f"{speed.images_per_s:.1f} images a second, with {counted(conditions.concurrency, 'image')} at a time"
        print_lines(f"The server answered {load}. Latency: {latency}.")
    print_lines(*statement.details, f"The report is {out / 'report.html'}")
    with (out / "failures.jsonl").open(encoding="utf-8") as lines:
        print_failures((Failure(**json.loads(line)) for line in lines), metrics.failed, out / "failures.jsonl")
    if not metrics.passed:
        raise Exit(1)


def _print_accuracy(metrics: Metrics) -> None:
    headers = ("AP", "AP50", "AP75", "AP small", "AP medium", "AP large")
    rows = [
        [*map(points, (one.ap, one.ap50, one.ap75, one.ap_small, one.ap_medium, one.ap_large))]
        for one in (metrics.task_accuracy, metrics.accuracy)
        if one
    ]
    if metrics.task_accuracy:
        print_table(("", *headers), [[called([metrics.scored_by]), *rows[0]], ["boxes", *rows[1]]])
    else:
        print_table(headers, rows, text_columns=0)


def _print_thresholds(thresholds: Operating, out: Path) -> None:
    rows = [
        (f"{one.min_score:g}", *map(percent, (one.precision, one.recall, one.f1)), f"{one.false_per_image:.2f}")
        for one in thresholds.curve
        if one.min_score in _THRESHOLDS_SHOWN
    ]
    print_lines()
    print_table(("threshold", "precision", "recall", "F1", "false boxes an image"), rows, text_columns=0)
    print_lines("", *threshold_lines(thresholds))
    if shipped := thresholds.shipped:
        shares = f"precision {percent(shipped.precision)} and recall {percent(shipped.recall)}"
        print_lines(f"{out / THRESHOLDS_NAME} has a threshold for each class. Together they give {shares}.")
