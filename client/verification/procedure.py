"""`verify`: the same samples through the live server and through the original model."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

from dalidet.client.detector import Detector
from dalidet.client.metrics.gates import MIN_IMAGES, judge_agreement, judge_ap
from dalidet.client.metrics.scoring import tabulate
from dalidet.client.metrics.summary import Summary, summarise
from dalidet.client.metrics.verdict import StageFault, Verdict
from dalidet.client.report.files import write_json
from dalidet.client.report.page import write_report
from dalidet.client.rpc.connection import DEFAULT_URL, Access
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S, Pace, default_concurrency
from dalidet.client.rpc.fleet import Fleet, open_fleet
from dalidet.client.rpc.statistics import read_totals, steps_between
from dalidet.client.runs.jobs import JobReader
from dalidet.client.runs.run import Conditions, Run, Servers
from dalidet.client.runs.send import Plan, Tally, send
from dalidet.client.verification.choice import open_reference
from dalidet.client.verification.comparison import Comparison
from dalidet.client.verification.reference import Reference
from dalidet.data.classes import read_numbering
from dalidet.data.store import Shards, find_shards, shown
from dalidet.errors import InputError
from dalidet.files import publishing
from dalidet.interfaces import Progress

log = logging.getLogger(__name__)


def verify(
    shards: Shards,
    out: str | Path,
    *,
    url: str = DEFAULT_URL,
    name: str = "",
    reference: str | Path | None = None,
    limit: int | None = None,
    ap_floor: float = 0.99,
    classes: str | Path | None = None,
    member: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    access: Access | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes `verify.json` and `report.html` to `out`, and returns what `verify.json` holds.

    The options are those of `dalidet verify`. A failed gate does not raise: look at `passed` and `stage`.
    """
    out, locations = Path(out), find_shards(shards)
    if not 0 <= ap_floor <= 1 or (limit is not None and limit < 1):
        raise InputError("ap_floor is a share of the reference's AP, from 0 to 1, and limit must be at least 1")
    numbering = read_numbering(classes) if classes else None
    show = on_progress or (lambda *_: None)
    with (
        open_fleet([url], name, access) as fleet,
        Detector(url, name=name, timeout_s=timeout_s, access=access) as detector,
    ):
        card = fleet.card
        original = open_reference(card, reference)
        out.mkdir(parents=True, exist_ok=True)
        for stale in ("verify.json", "report.html"):
            (out / stale).unlink(missing_ok=True)
        plan = Plan(card, Pace(default_concurrency(card), timeout_s), member=member, limit=limit, labels_optional=True)
        reader = plan.reader(dict(enumerate(locations)))
        # The server goes first and alone, so that the reference does not slow it down.
        tally, conditions = _serve_all(fleet, plan, reader, show)
        records = sorted(tally.records, key=lambda record: record.place)
        comparison = Comparison(detector, card, original)
        comparison.probe()
        for done, (job, record) in enumerate(zip(reader, records, strict=False), 1):
            comparison.add(job, record)
            show(len(records) + done, 2 * len(records))

    names = [shown(location) for location in locations]
    run = Run(card, names, numbering or reader.classes.categories, records, tally.traffic, conditions)
    summary = summarise(run)
    run = dataclasses.replace(run, pictures=reader.thumbnails(summary.pictured()))
    verdict = _verdict(run, summary, comparison, original, ap_floor)
    with publishing(out, last="verify.json") as scratch:
        write_report(scratch / "report.html", run, summary, verdict)
        write_json(scratch / "verify.json", verdict.as_json())
    for warning in verdict.warnings:
        log.warning("%s", warning)
    return verdict.as_json()


def _serve_all(fleet: Fleet, plan: Plan, reader: JobReader, show: Progress) -> tuple[Tally, Conditions]:
    tally, totals, began = Tally(), read_totals(fleet.connections, plan.ensemble), time.monotonic()
    send(
        plan.jobs(reader),
        tally,
        plan,
        fleet.connections,
        on_done=lambda done: show(done, 2 * plan.estimated_total(reader)),
    )
    tally.traffic.seconds = time.monotonic() - began
    steps = steps_between(totals, read_totals(fleet.connections, plan.ensemble))
    servers = Servers(fleet.version, [connection.url for connection in fleet.connections])
    return tally, Conditions(plan.ensemble, plan.pace.concurrency, steps, servers)


def _verdict(run: Run, summary: Summary, comparison: Comparison, original: Reference, floor: float) -> Verdict:
    categories = run.card.class_names if run.categories is None else run.categories
    ap = judge_ap(summary.tables, tabulate(comparison.reference_records, original.class_names, categories), floor)
    agreement = judge_agreement(comparison.agreements)
    findings = comparison.findings()
    if not findings and not (ap or agreement).passed:
        findings = [_cause_of_loss(comparison, "AP" if ap else "agreement")]
    metrics = summary.metrics
    warnings = [*(metrics.warnings if ap else []), *comparison.warnings]
    if original.origin.weights_sha256 != run.card.weights_sha256:
        warnings.append("the reference's weights are not the files that the server was built from")
    if len(run.records) < MIN_IMAGES:
        warnings.append(f"fewer than {MIN_IMAGES} samples cannot confirm a loss, so only the stages were judged")
    return Verdict(
        passed=not findings and not summary.failures,
        stage=findings[0].stage if findings else None,
        findings=findings,
        ap=ap,
        agreement=agreement,
        samples=metrics.samples,
        failed=metrics.failed,
        failures=summary.failures,
        warnings=warnings,
        reference=original.origin,
        server=run.conditions.server,
        data=metrics.data,
        build=run.card,
        client=metrics.client,
    )


def _cause_of_loss(comparison: Comparison, measure: str) -> StageFault:
    """For a loss that no stage explains: the recipe's canvas where it is not the reference's, else its precision."""
    stage, cause = "network", "the pixels are the reference's, so try --precision fp32 or a higher max_detections"
    if comparison.other_sizes:
        stage = "resize"
        cause = "the canvas differs from the reference's sizes; try a larger one, or --resize checkpoint"
    return StageFault(stage, f"{measure} is below its floor: {cause}", "all samples", 1)
