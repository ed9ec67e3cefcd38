"""`dalidet predict`."""

import itertools
import json
import re
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import print_failures, print_lines, print_table, progress_bar
from dalidet.client.predicting.sink import DRAWN, EVENTS, FAILURES, LABELS, PASSED_OVER, PREDICTIONS
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.data.video import is_live
from dalidet.errors import InputError


@options.with_access
def predict(
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCES...", help="Images, PDFs, folders, globs, shards, videos, URLs or a live source."),
    ],
    out: options.Out,
    url: options.Urls = None,
    name: options.Name = "",
    min_score: options.MinScore = None,
    thresholds: options.ThresholdsPath = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Use every Nth frame of a video.")] = 1,
    dpi: options.Dpi = None,
    tile: options.Tile = False,
    track: Annotated[bool, Option("--track", help="Give each object of a video one id in all of its frames.")] = False,
    lines: Annotated[
        list[str] | None, Option("--line", metavar="NAME=X,Y,X,Y", help="Track, and count the crossings of this line.")
    ] = None,
    zones: Annotated[
        list[str] | None, Option("--zone", metavar="NAME=X,Y,...", help="Track, and count the visits to this polygon.")
    ] = None,
    draw: Annotated[bool, Option("--draw", help="Save each image and video with its boxes.")] = False,
    labels: Annotated[
        str | None, Option(metavar="FORMAT", help="Also save the detections as a data set's labels: coco or yolo.")
    ] = None,
    concurrency: options.Concurrency = None,
    timeout_s: options.Timeout = DEFAULT_TIMEOUT_S,
    patience_s: options.Patience = DEFAULT_PATIENCE_S,
    part: Annotated[str | None, Option(metavar="I/N", help="Do only part I of N of the files, counted from 0.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the files over this Ray cluster.")] = None,
    processes: options.Processes = None,
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished or live run in --out.")] = False,
    access: options.Access | None = None,
) -> None:
    """Detect objects in many files, and save the results.

    It reads images, documents, shards and videos, and writes a line of JSON for each image, page or frame.
    """
    arguments: dict[str, Any] = locals() | {"url": url or DEFAULT_URL}
    arguments |= {"lines": _named_points("line", lines or []), "zones": _named_points("zone", zones or [])}
    may_be_live = any(is_live(source) or source.startswith(("http://", "https://")) for source in sources)
    with progress_bar("Predicting") as show, _stoppable() if may_be_live else nullcontext():
        summary = client.predict(**arguments, on_progress=show)
    _conclude(summary, out)


def _named_points(kind: str, typed: list[str]) -> dict[str, list[tuple[float, float]]]:
    """From texts such as `gate=0,300,960,300`. Brackets and spaces may stand between the numbers."""
    named = {}
    for text in typed:
        name, _, numbers = text.rpartition("=")
        name = name.strip() or kind
        if name in named:
            raise InputError(f"two {kind}s are called {name}; give each a name of its own, as in --{kind} NAME=...")
        try:
            values = [float(number) for number in re.findall(r"[^][(),;\s]+", numbers)]
            named[name] = list(zip(values[::2], values[1::2], strict=True))
        except ValueError:
            example = "gate=0,300,960,300" if kind == "line" else "bay=100,100,400,100,400,280"
            raise InputError(
                f"--{kind} takes a name and the x and y of each point, as in {example}; not {text}"
            ) from None
    return named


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
    if "account" in summary:
        _print_account(summary["account"], out)
    if summary.get("counts"):
        _print_counts(next(iter(summary["counts"].values())), out / EVENTS)
    own = summary.get("last_run", summary)  # of a live source's runs
    items, failed = own["items"], own["failed"]
    lines = [
        f"Wrote {items:,} line{'' if items == 1 else 's'} to {out / PREDICTIONS}, {summary['items_per_s']:.1f} a second"
    ]
    if "dropped" in summary:
        lines.append(f"Frames dropped to keep up: {own['dropped']:,}")
    if "counts" in summary:
        lines.append(f"Each crossing, entry and exit is in {out / EVENTS}")
    if summary["draw"] and items:
        lines.append(f"The boxes are drawn in {out / DRAWN}")
    if summary["labels"]:
        lines.append(f"The model-labelled data set is in {out / LABELS}")
    print_lines(*lines)
    with (out / FAILURES).open(encoding="utf-8") as listed:
        latest = itertools.islice(listed, max(0, summary["failed"] - failed), None)
        print_failures((_worded(json.loads(line)) for line in latest), failed, out / FAILURES)
    if failed:
        raise Exit(1)


def _print_account(account: dict[str, Any], out: Path) -> None:
    groups = account["passed_over"]
    rows = [("Found", account["found"]), ("Read", account["read"])]
    rows += [("Failed, wholly or in part", account["failed"])] if account["failed"] else []
    rows += [(f"Passed over: {group['reason']}", group["files"]) for group in groups] or [("Passed over", 0)]
    print_table(["", "Files"], ((title, f"{count:,}") for title, count in rows))
    for group in groups:
        if group["examples"]:
            unnamed = group["files"] - len(group["examples"])
            more = f" and {unnamed:,} more in {out / PASSED_OVER}" if unnamed else ""
            print_lines(f"Passed over ({group['reason']}): {', '.join(group['examples'])}{more}")


def _print_counts(counts: dict[str, Any], events: Path) -> None:
    """For each line and zone, the sums over the videos, with their classes. `counts` are those of any one video."""
    classes: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    with events.open(encoding="utf-8") as file:
        for event in map(json.loads, file):
            kind = "line" if "line" in event else "zone"
            classes[kind, event[kind], event["direction"]][event["class_name"]] += 1

    def worded(way: str, counted: Counter[str]) -> str:
        each = ", ".join(f"{name} {count:,}" for name, count in counted.most_common())
        return f"{way} {counted.total():,}{f' ({each})' if each else ''}"

    for kind in ("line", "zone"):
        for name, ways in counts[f"{kind}s"].items():
            print_lines(f"{kind.title()} {name}: {', '.join(worded(way, classes[kind, name, way]) for way in ways)}")


def _worded(failure: dict[str, Any]) -> str:
    frame = "" if failure["frame"] is None else f", frame {failure['frame']}"
    page = f", page {failure['page']}" if "page" in failure else ""
    return f"{failure['source']}{frame}{page}: {failure['error']}"
