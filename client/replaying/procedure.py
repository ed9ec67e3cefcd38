"""Replays shards against live servers: accuracy and speed from the same requests."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from dalidet.client.detector import NO_SAMPLE_ENSEMBLE
from dalidet.client.metrics.operating import Goal
from dalidet.client.metrics.summary import summarise
from dalidet.client.metrics.verdicts.gates import Gates
from dalidet.client.replaying.merging import load_together, shard_checksum
from dalidet.client.replaying.plan import ReplayPlan
from dalidet.client.replaying.samples import Samples, Selection, Sent
from dalidet.client.report.explanation import places_to_picture
from dalidet.client.report.files import RESULTS, write_results
from dalidet.client.rpc.connection import DEFAULT_URL, Access
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.client.rpc.statistics import read_totals, steps_between
from dalidet.client.runs.finished import Conditions, Run, Servers
from dalidet.client.runs.journal import Identity, resumable_journal, unfinished_journal
from dalidet.client.runs.parts import Part
from dalidet.client.runs.runner import open_runner
from dalidet.data.addresses import shown
from dalidet.data.classes import read_numbering
from dalidet.data.remote.bucket import side_by_side
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.outputs import Outputs, claim


def replay(
    shards: Shards,
    out: str | Path,
    *,
    url: str | Sequence[str] = DEFAULT_URL,
    name: str = "",
    limit: int | None = None,
    repeat: int = 1,
    classes: str | Path | None = None,
    member: str | None = None,
    ensemble: str = "evaluate",
    tile: bool = False,
    min_ap: float | None = None,
    max_p99_ms: float | None = None,
    target_precision: float | None = None,
    target_recall: float | None = None,
    concurrency: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    patience_s: float = DEFAULT_PATIENCE_S,
    part: str | None = None,
    ray: str | None = None,
    processes: int | None = None,
    restart: bool = False,
    access: Access | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Sends every sample through `evaluate`, writes the results to `out` and returns what `metrics.json` holds.

    The options are those of `dalidet replay`. An interrupted replay resumes when it is called again.
    """
    out, shard_set = Path(out), ShardSet.of(shards)
    locations, show = shard_set.locations, on_progress or (lambda *_: None)
    _check(limit, repeat, ensemble, tile=tile, on_ray=bool(ray))
    gates, goal = Gates(min_ap, max_p99_ms), Goal(target_precision, target_recall)
    numbering = read_numbering(classes) if classes else None
    selection = Selection(Part.parse(part or "0/1", len(locations)), limit, repeat)
    checksums = side_by_side(shard_checksum, locations) if selection.part.count > 1 else []
    with shard_set, open_runner(url, name, access, processes=processes, ray=ray) as runner:
        fleet, card = runner.fleet, runner.fleet.card
        if ensemble == "sample" and card.sample is None:
            raise InputError(NO_SAMPLE_ENSEMBLE)
        plan = ReplayPlan(card, runner.pace(concurrency, timeout_s, patience_s), ensemble, member, tile=tile)
        samples = Samples(plan, {index: locations[index] for index in selection.part.shards()}, shard_set, selection)
        identity = _identity(plan, selection, locations)
        with claim(out, "replay") as outputs, resumable_journal(outputs) as journal:
            outputs.check(RESULTS)
            journal.begin(identity, restart=restart)
            samples.sent = Sent(out, {place: (key, checksum) for place, key, checksum in journal.done()})
            totals = read_totals(fleet.connections, ensemble)
            runner.run(plan, samples, journal, lambda done: show(done, samples.estimated_total()))
            ended, steps = time.time(), steps_between(totals, read_totals(fleet.connections, ensemble))
            servers = Servers(fleet.version, runner.urls)
            run = Run(
                card=card,
                shards=[shown(location) for location in locations],
                categories=numbering or samples.classes.categories,
                records=journal.records(card.class_names),
                traffic=journal.traffic(),
                conditions=Conditions(ensemble, plan.pace.concurrency, steps, servers, part or None, tile=tile or None),
                classes_given=bool(numbering),
                identity=identity,
                shard_checksums=checksums,
                ended=ended,
            )
            summary = summarise(run, gates, goal)
            run = dataclasses.replace(run, pictures=samples.thumbnails(places_to_picture(summary)))
            write_results(run, summary, outputs)
    return summary.metrics.as_json()


def merge(
    parts: Iterable[str | Path],
    out: str | Path,
    *,
    min_ap: float | None = None,
    max_p99_ms: float | None = None,
    target_precision: float | None = None,
    target_recall: float | None = None,
) -> dict[str, Any]:
    """Writes to `out` what one replay of all the data would, and returns what `metrics.json` holds.

    It needs neither the shards nor a server. Missing, repeated, unfinished or mismatched parts raise `InputError`.
    """
    out, gates, goal = Path(out), Gates(min_ap, max_p99_ms), Goal(target_precision, target_recall)
    if Outputs(out, "replay").receipt.exists() or unfinished_journal(out, "replay").exists():
        raise InputError(f"{out} holds a replay of its own; choose another --out")
    run = load_together([Path(folder) for folder in parts])
    with claim(out, "merge", RESULTS) as results:
        summary = summarise(run, gates, goal)
        write_results(run, summary, results)
    return summary.metrics.as_json()


def _check(limit: int | None, repeat: int, ensemble: str, *, tile: bool, on_ray: bool) -> None:
    if repeat < 1 or (limit is not None and limit < 1):
        raise InputError("limit and repeat must be at least 1")
    if ensemble not in ("evaluate", "sample"):
        raise InputError(f"--ensemble is evaluate or sample, not {ensemble}")
    if tile and ensemble != "evaluate":
        raise InputError("--tile does not go with --ensemble sample, which detects nothing")
    if limit and on_ray:
        raise InputError("--limit counts samples in order, and Ray sends shards side by side; give fewer shards")


def _identity(plan: ReplayPlan, selection: Selection, locations: Sequence[str]) -> Identity:
    """Shards go by their names alone, since they may be moved or mended. The samples sent are compared one by one."""
    return {
        "model settings or weights": plan.card.fingerprint(),
        "data": [PurePosixPath(shown(location)).name for location in locations],
        "options": {"limit": selection.limit, "member": plan.member, "ensemble": plan.ensemble, "tile": plan.tile},
        "part": [selection.part.index, selection.part.count],
    }
