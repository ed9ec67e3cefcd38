"""Replays shards against live servers: accuracy and speed from the same requests."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dalidet.client import resuming
from dalidet.client.classes import read_numbering
from dalidet.client.connection import DEFAULT_URL, Access, Connection
from dalidet.client.dispatch import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S, Dispatcher, Pace, default_concurrency
from dalidet.client.journal import open_journal
from dalidet.client.packing import Progress
from dalidet.client.records import NO_SAMPLE_ENSEMBLE, Job, JobReader, record_of
from dalidet.client.results import RESULT_FILES, Gates, Run, write_results
from dalidet.client.shards.locating import Shards, find_shards, shown
from dalidet.client.steps import read_totals, steps_between
from dalidet.errors import InputError


def replay(
    shards: Shards,
    out: str | Path,
    *,
    url: str = DEFAULT_URL,
    name: str = "",
    limit: int | None = None,
    repeat: int = 1,
    classes: str | Path | None = None,
    member: str | None = None,
    ensemble: str = "evaluate",
    min_ap: float | None = None,
    max_p99_ms: float | None = None,
    concurrency: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    patience_s: float = DEFAULT_PATIENCE_S,
    restart: bool = False,
    access: Access | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Sends every sample through `evaluate`, writes the results to `out` and returns what `metrics.json` holds.

    The options are those of `dalidet replay`. An interrupted replay resumes when it is called again.
    """
    out, locations = Path(out), find_shards(shards)
    if repeat < 1 or (limit is not None and limit < 1):
        raise InputError("limit and repeat must be at least 1")
    gates = Gates(min_ap, max_p99_ms)
    numbering = read_numbering(classes) if classes else None
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(Connection(url, name, access)))]
        card = connections[0].card()
        if ensemble not in ("evaluate", "sample"):
            raise InputError(f"--ensemble is evaluate or sample, not {ensemble}")
        if ensemble == "sample" and card.sample is None:
            raise InputError(NO_SAMPLE_ENSEMBLE)
        pace = Pace(concurrency or default_concurrency(card), timeout_s, patience_s)
        server = {"version": connections[0].version(), "urls": [url]}

        journal = stack.enter_context(open_journal(out))
        identity = {
            "model settings or weights": card.fingerprint(),
            "data": resuming.describe_shards(locations),
            "options": [limit, member, ensemble],
        }
        resuming.begin(journal, identity, out, restart=restart)
        for stale in RESULT_FILES:
            (out / stale).unlink(missing_ok=True)

        reader = JobReader(dict(enumerate(locations)), card, member, ensemble=ensemble)
        jobs = itertools.chain(
            resuming.unsent(itertools.islice(reader, limit), journal, out), _repeats(reader, limit, repeat)
        )
        totals = read_totals(connections, ensemble)
        outcomes = Dispatcher(connections, card, ensemble, pace).run(job.work() for job in jobs)
        try:
            for done, outcome in enumerate(outcomes, len(journal) + 1):
                journal.unsaved.note(outcome, repeat=not outcome.tag.counts)
                if outcome.tag.counts:
                    journal.add(record_of(outcome, card, scored=ensemble == "evaluate"))
                journal.save_if_due()
                if on_progress:
                    on_progress(done, repeat * min(reader.estimated_total(), limit or 2**62))
        finally:
            journal.save()

        steps = steps_between(totals, read_totals(connections, ensemble))
        facts = {"ensemble": ensemble, "concurrency": pace.concurrency, "steps": steps, "server": server}
        names = [shown(location) for location in locations]
        run = Run(
            card,
            names,
            numbering or reader.categories,
            list(journal.records()),
            journal.traffic(),
            facts,
            reader.thumbnails,
        )
        metrics = write_results(run, gates, out)
        journal.note_facts(finished=True)
        return metrics


def _repeats(reader: JobReader, limit: int | None, repeat: int) -> Iterator[Job]:
    for _ in range(repeat - 1):
        for job in itertools.islice(reader, limit):
            yield dataclasses.replace(job, counts=False)
