"""Replays shards against live servers: accuracy and speed from the same requests."""

import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from dalidet.client.metrics.gates import Gates
from dalidet.client.metrics.operating import Goal
from dalidet.client.metrics.summary import summarise
from dalidet.client.report.explanation import places_to_picture
from dalidet.client.report.files import RESULTS, write_results
from dalidet.client.rpc.connection import DEFAULT_URL, Access
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S, Pace
from dalidet.client.rpc.fleet import Fleet, open_fleet
from dalidet.client.rpc.statistics import read_totals, steps_between
from dalidet.client.runs.jobs import NO_SAMPLE_ENSEMBLE, JobReader
from dalidet.client.runs.journal import JOURNAL_NAME, Identity, Journal, Sent, open_journal
from dalidet.client.runs.parts import Part, glimpses, load_together
from dalidet.client.runs.processes import Workers, worthwhile_processes
from dalidet.client.runs.run import Conditions, Run, Servers
from dalidet.client.runs.send import Plan, send
from dalidet.data.classes import Names, read_numbering
from dalidet.data.fetch import is_plain_tar
from dalidet.data.shard import SharedClasses
from dalidet.data.shelf import Shelf
from dalidet.data.store import Shards, is_url, shown
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.outputs import claim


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
    out, shelf, urls = Path(out), Shelf.of(shards), [url] if isinstance(url, str) else list(url)
    locations = shelf.locations
    _check(limit, repeat, ensemble, processes, on_ray=bool(ray))
    if tile and ensemble != "evaluate":
        raise InputError("--tile does not go with --ensemble sample, which detects nothing")
    gates, share = Gates(min_ap, max_p99_ms), Part.parse(part or "0/1", len(locations))
    goal, numbering = Goal(target_precision, target_recall), read_numbering(classes) if classes else None
    own = {index: locations[index] for index in share.shards()}
    seen = glimpses(locations) if share.count > 1 else None  # only other parts are compared with it
    with shelf, open_fleet(urls, name, access) as fleet:
        card = fleet.card
        if ensemble == "sample" and card.sample is None:
            raise InputError(NO_SAMPLE_ENSEMBLE)
        pace = Pace(concurrency or (min if ray else sum)(fleet.concurrencies()), timeout_s, patience_s)
        plan = Plan(card, pace, ensemble, member, limit, repeat, share, tile=tile)
        reader = plan.reader(own, shelf)
        with claim(out, "replay", RESULTS) as results, open_journal(out) as journal:
            sent = journal.begin(_identity(plan, locations), restart=restart)
            totals, show = read_totals(fleet.connections, ensemble), on_progress or (lambda *_: None)
            if ray:
                categories = _send_on_ray(ray, plan, own, shelf, sent, journal, urls, access, show)
            elif (count := _process_count(processes, plan, own, reader)) > 1:
                with Workers(count, plan, urls, access) as workers:
                    categories = _send_by_workers(workers, plan, reader, sent, journal, show)
            else:
                categories = _send_here(fleet, plan, reader, sent, journal, show)
            ended, steps = time.time(), steps_between(totals, read_totals(fleet.connections, ensemble))
            run = Run(
                card,
                [shown(location) for location in locations],
                numbering or categories,
                list(journal.records()),
                journal.traffic(),
                Conditions(
                    ensemble, pace.concurrency, steps, Servers(fleet.version, urls), part or None, tile=tile or None
                ),
                classes_given=bool(numbering),
                glimpses=seen,
                ended=ended,
            )
            summary = summarise(run, gates, goal)
            run = dataclasses.replace(run, pictures=reader.thumbnails(places_to_picture(summary)))
            write_results(run, summary, results)
            run.finish(journal)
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
    if (out / JOURNAL_NAME).exists():
        raise InputError(f"{out} holds a replay of its own; choose another --out")
    run = load_together([Path(folder) for folder in parts])
    with claim(out, "merge", RESULTS) as results:
        summary = summarise(run, gates, goal)
        write_results(run, summary, results)
    return summary.metrics.as_json()


def _check(limit: int | None, repeat: int, ensemble: str, processes: int | None, *, on_ray: bool) -> None:
    if repeat < 1 or (limit is not None and limit < 1):
        raise InputError("limit and repeat must be at least 1")
    if processes is not None and (processes < 1 or on_ray):
        raise InputError("--processes must be at least 1, and does not go with --ray")
    if ensemble not in ("evaluate", "sample"):
        raise InputError(f"--ensemble is evaluate or sample, not {ensemble}")
    if limit and on_ray:
        raise InputError("--limit counts samples in order, and Ray sends shards side by side; give fewer shards")


def _identity(plan: Plan, locations: Sequence[str]) -> Identity:
    shards = [[PurePosixPath(shown(one)).name, None if is_url(one) else Path(one).stat().st_size] for one in locations]
    options = [plan.limit, plan.member, plan.ensemble]
    if plan.tile:  # only then, so that the journals of release 1 resume
        options.append("tile")
    return Identity(plan.card.fingerprint(), shards, options, [plan.part.index, plan.part.count])


def _send_here(
    fleet: Fleet, plan: Plan, reader: JobReader, sent: Sent, journal: Journal, show: Progress
) -> Names | None:
    """Returns the shards' class names."""
    jobs = plan.jobs(reader, sent)

    def on_done(done: int) -> None:
        show(len(sent.samples) + done, plan.estimated_total(reader))

    with journal.timed():
        send(jobs, journal, plan, fleet.connections, absent=fleet.absent, on_done=on_done)
    return reader.classes.categories


def _process_count(wanted: int | None, plan: Plan, shards: Mapping[int, str], reader: JobReader) -> int:
    """By default, several only where the server is a GPU and the replay is long enough to repay their start."""
    if wanted is None and plan.card.device != "gpu":
        return 1
    if not all(map(is_plain_tar, shards.values())):
        if (wanted or 1) > 1:
            raise InputError("--processes needs shards that are local and not compressed")
        return 1
    if wanted is None:
        next(reader.tickets(), None)
        wanted = worthwhile_processes(plan.estimated_total(reader), plan.pace.concurrency)
    return min(wanted, plan.pace.concurrency)


def _send_by_workers(
    workers: Workers, plan: Plan, reader: JobReader, sent: Sent, journal: Journal, show: Progress
) -> Names | None:
    done = len(sent.samples)
    tickets = plan.tickets(reader, sent, portable=True)
    with journal.timed():
        for report in workers.send(tickets):
            journal.take_all(report.records, report.traffic)
            total = plan.estimated_total(reader)
            for count in range(done + 1, done + report.done + 1):
                show(count, total)
            done += report.done
    return reader.classes.categories


def _send_on_ray(
    address: str,
    plan: Plan,
    shards: Mapping[int, str],
    shelf: Shelf,
    sent: Sent,
    journal: Journal,
    urls: Sequence[str],
    access: Access | None,
    show: Progress,
) -> Names | None:
    from dalidet.client.runs import cluster

    classes = SharedClasses()
    with cluster.connected(address), journal.timed():
        for count, done in enumerate(cluster.send_shards(plan, shards, sent, urls, access), 1):
            shelf.check(shards[done.shard])
            classes.add(shown(shards[done.shard]), done.categories)
            journal.take_all(done.tally.records, done.tally.traffic)
            show(len(journal), len(journal) * len(shards) // count)
    return classes.categories
