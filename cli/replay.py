"""`dalidet replay`."""

import itertools
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import out as stdout
from dalidet.cli.console import print_error, print_table, printable, progress_bar
from dalidet.client.connection import DEFAULT_URL
from dalidet.client.dispatch import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S


def replay(
    shards: options.Shards,
    out: options.Out,
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    limit: options.Limit = None,
    classes: options.Classes = None,
    member: options.Member = None,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Loop the data N times; the first pass is scored.")] = 1,
    concurrency: Annotated[int | None, Option(min=1, metavar="N", help="Requests in flight.")] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    patience: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long to wait for a lost or overloaded server.")
    ] = DEFAULT_PATIENCE_S,
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished replay in --out.")] = False,
) -> None:
    """Send shards through the server; report accuracy and speed from the same requests."""
    with progress_bar("Replaying") as show:
        metrics = client.replay(
            shards,
            out,
            url=url,
            name=name,
            limit=limit,
            repeat=repeat,
            classes=classes,
            member=member,
            concurrency=concurrency,
            timeout_s=timeout,
            patience_s=patience,
            restart=restart,
            on_progress=show,
        )
    conclude(metrics, out)


def points(ap: float | None) -> str:
    return "-" if ap is None else f"{100 * ap:.2f}"


def conclude(metrics: dict[str, Any], out: Path) -> None:
    columns = {
        "AP": "ap",
        "AP50": "ap50",
        "AP75": "ap75",
        "small": "ap_small",
        "medium": "ap_medium",
        "large": "ap_large",
    }
    print_table(list(columns), [[points(metrics[key]) for key in columns.values()]], text_columns=0)
    if metrics["steps"]:
        stdout.print()
        rows = [
            (step["name"], f"{step['queue_ms']:.1f}", f"{step['compute_ms']:.1f}", f"{step['mean_batch_size']:.1f}")
            for step in metrics["steps"]
        ]
        print_table(("step", "queue ms", "compute ms", "mean batch"), rows)
    stdout.print(f"\n{metrics['samples']} samples, {metrics['failed']} failed")
    if metrics["answered"]:
        latency = ", ".join(f"{name} {value:.1f} ms" for name, value in metrics["latency_ms"].items())
        stdout.print(f"{metrics['images_per_s']:.1f} images/s with {metrics['concurrency']} in flight; {latency}")
    stdout.print(printable(f"Results are in {out}"))
    with (out / "failures.jsonl").open(encoding="utf-8") as lines:
        for failure in map(json.loads, itertools.islice(lines, 5)):
            print_error(f"{failure['shard']}: sample {failure['key']}: {failure['error']}")
    if metrics["failed"] > 5:
        print_error(f"and {metrics['failed'] - 5} more in {out / 'failures.jsonl'}")
    if metrics["failed_repeats"]:
        print_error(f"the server failed {metrics['failed_repeats']} repeated requests")
    if metrics["failed"] or metrics["failed_repeats"]:
        raise Exit(1)
