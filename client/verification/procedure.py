"""`verify`: the same samples through the live server and through the original model."""

import dataclasses
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dalidet.client.detector import Detector
from dalidet.client.metrics.summary import summarise
from dalidet.client.replaying.plan import ReplayPlan
from dalidet.client.replaying.samples import Samples, Selection
from dalidet.client.report.explanation import places_to_picture
from dalidet.client.report.files import write_json
from dalidet.client.report.page import write_report
from dalidet.client.rpc.connection import DEFAULT_URL, Access
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S, Pace
from dalidet.client.rpc.fleet import Fleet, open_fleet
from dalidet.client.rpc.statistics import read_totals, steps_between
from dalidet.client.runs.finished import Conditions, Run, Servers
from dalidet.client.runs.records import Job, Record, Traffic
from dalidet.client.runs.send import send_source
from dalidet.client.verification.batching import ResentSample, check_batching, places_to_resend
from dalidet.client.verification.comparison import Comparison
from dalidet.client.verification.conclusion import conclude
from dalidet.client.verification.references.choice import open_reference
from dalidet.client.verification.wording import statement_of
from dalidet.data.addresses import shown
from dalidet.data.classes import read_numbering
from dalidet.data.image_folder import find_shards_or_images
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.stamp import DataChanged
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.outputs import claim

log = logging.getLogger(__name__)

_RESULTS = ("verify.json", "report.html")


def verify(
    shards: Shards,
    out: str | Path,
    *,
    url: str = DEFAULT_URL,
    name: str = "",
    reference: str | Path | None = None,
    limit: int | None = None,
    ap_floor: float = 0.99,
    strict: bool = True,
    classes: str | Path | None = None,
    member: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    access: Access | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes `verify.json` and `report.html` to `out`, and returns what `verify.json` holds.

    The options are those of `dalidet verify`. A failed gate does not raise: look at `outcome` and `stage`.
    `passed` is true only if that is the outcome. `exit_status` is the command's: 1 unless it passed or, without
    `strict`, was not settled.
    """
    shard_set = ShardSet.of(shards, find_shards_or_images)
    locations = shard_set.locations
    if not 0 <= ap_floor <= 1 or (limit is not None and limit < 1):
        raise InputError("--ap-floor is a share of the reference's AP, from 0 to 1, and --limit must be at least 1")
    numbering = read_numbering(classes) if classes else None
    show = on_progress or (lambda *_: None)
    with (
        shard_set,
        open_fleet([url], name, access) as fleet,
        Detector(url, name=name, timeout_s=timeout_s, access=access) as detector,
        claim(Path(out), "verify", _RESULTS) as results,
    ):
        card = fleet.card
        original = open_reference(card, reference)
        if original.task != card.task:
            raise InputError(
                f"the task of the served model is {card.task}, and that of {original.origin.model} is {original.task}; "
                "name a --reference of the same task"
            )
        plan = ReplayPlan(card, Pace(fleet.concurrencies()[0], timeout_s), member=member)
        samples = Samples(plan, dict(enumerate(locations)), shard_set, Selection(limit=limit, labels_optional=True))
        # The server goes first and alone, so that the reference does not slow it down.
        records, traffic, conditions = _serve_all(fleet, plan, samples, show)
        comparison = Comparison(detector, card, original)
        resent = _compare_all(comparison, map(plan.read, samples.tickets()), records, show)
        batching, fault = check_batching(resent, fleet.connections[0], plan, conditions.steps)
        if fault:
            comparison.note_changing_answers(fault)

        names, unlabelled = [shown(location) for location in locations], frozenset(samples.unlabelled)
        categories = numbering or samples.classes.categories
        run = Run(
            card,
            names,
            categories,
            records,
            traffic,
            conditions,
            unlabelled=unlabelled,
            classes_given=bool(numbering),
        )
        if not run.labelled(records) and len(unlabelled) < len(locations):
            comparison.warnings.append("--limit ended the run before any labelled sample; name labelled shards first")
        summary = summarise(run)
        shown_places = {*places_to_picture(summary), *comparison.differences.places()}
        run = dataclasses.replace(run, pictures=samples.thumbnails(shown_places))
        verdict = conclude(run, summary, comparison, batching, original, ap_floor=ap_floor, strict=strict)
        with results.publishing(_RESULTS) as scratch:
            galleries = comparison.differences.galleries(run.pictures)
            write_report(scratch / "report.html", run, summary, statement_of(verdict), verdict, galleries)
            write_json(scratch / "verify.json", verdict.as_json())
    for warning in verdict.warnings:
        log.warning("%s", warning)
    return verdict.as_json()


def _serve_all(
    fleet: Fleet, plan: ReplayPlan, samples: Samples, show: Progress
) -> tuple[list[Record], Traffic, Conditions]:
    records, traffic = [], Traffic()
    totals, began = read_totals(fleet.connections, plan.ensemble), time.monotonic()
    for delivery in send_source(plan, samples, fleet.connections):
        records.append(delivery.record)
        traffic.note(delivery)
        show(len(records), 2 * samples.estimated_total())
    traffic.seconds = time.monotonic() - began
    records.sort(key=lambda record: record.place)
    steps = steps_between(totals, read_totals(fleet.connections, plan.ensemble))
    servers = Servers(fleet.version, [connection.url for connection in fleet.connections])
    return records, traffic, Conditions(plan.ensemble, plan.pace.concurrency, steps, servers)


def _compare_all(
    comparison: Comparison, jobs: Iterable[Job], records: Sequence[Record], show: Progress
) -> list[ResentSample]:
    """Returns the samples to send again, which saves reading the shards once more."""
    comparison.probe()
    samples, chosen = [], places_to_resend(records)
    for done, (record, job) in enumerate(zip(records, jobs, strict=False), 1):
        if (job.key, job.checksum) != (record.key, record.checksum):
            raise DataChanged.at(f"sample {record.key}")
        if (size_hw := comparison.add(job, record)) and record.place in chosen:
            samples.append(ResentSample(job, record, size_hw))
        show(len(records) + done, 2 * len(records))
    return samples
