"""`dalidet predict`."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import print_failures, print_lines, progress_bar
from dalidet.client.predicting.sink import DRAWN, FAILURES, LABELS, PREDICTIONS
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.data.video import is_live


@options.with_access
def predict(
    sources: Annotated[
        list[str], Argument(metavar="SOURCES...", help="Images, folders, globs, shards, videos, URLs or a live source.")
    ],
    out: options.Out,
    url: options.Urls = None,
    name: options.Name = "",
    min_score: options.MinScore = None,
    thresholds: options.ThresholdsPath = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Use every Nth frame of a video.")] = 1,
    tile: options.Tile = False,
    draw: Annotated[bool, Option("--draw", help="Save each image and video with its boxes.")] = False,
    labels: Annotated[
        str | None, Option(metavar="FORMAT", help="Also write a model-labelled data set: coco or yolo.")
    ] = None,
    concurrency: options.Concurrency = None,
    timeout_s: options.Timeout = DEFAULT_TIMEOUT_S,
    patience_s: options.Patience = DEFAULT_PATIENCE_S,
    part: Annotated[str | None, Option(metavar="I/N", help="Do one share of the files; I counts from 0.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the files over this Ray cluster.")] = None,
    processes: options.Processes = None,
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished prediction in --out.")] = False,
    access: options.Access | None = None,
) -> None:
    """Detect objects in images, folders, shards and videos; write a line for each image or frame."""
    arguments: dict[str, Any] = locals() | {"url": url or DEFAULT_URL}
    with progress_bar("Predicting") as show, _stoppable() if any(map(is_live, sources)) else nullcontext():
        summary = client.predict(**arguments, on_progress=show)
    _conclude(summary, out)


@contextmanager
def _stoppable() -> Iterator[None]:
    """A service manager's SIGTERM ends a live source as Ctrl-C does."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _conclude(summary: dict[str, Any], out: Path) -> None:
    """Prints what `predict.json` holds, and exits 1 if anything failed."""
    items, failed = summary["items"], summary["failed"]
    lines = [
        f"Wrote {items:,} line{'' if items == 1 else 's'} to {out / PREDICTIONS}, {summary['items_per_s']:.1f} a second"
    ]
    if "dropped" in summary:
        lines.append(f"Frames dropped to keep up: {summary['dropped']:,}")
    if summary["draw"] and items:
        lines.append(f"The boxes are drawn in {out / DRAWN}")
    if summary["labels"]:
        lines.append(f"The model-labelled data set is in {out / LABELS}")
    print_lines(*lines)
    with (out / FAILURES).open(encoding="utf-8") as listed:
        print_failures((_worded(json.loads(line)) for line in listed), failed, out / FAILURES)
    if failed:
        raise Exit(1)


def _worded(failure: dict[str, Any]) -> str:
    frame = "" if failure["frame"] is None else f", frame {failure['frame']}"
    return f"{failure['source']}{frame}: {failure['error']}"
